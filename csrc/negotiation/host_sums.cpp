#include "negotiation/host_sums.h"

#include <cstring>

#include "collectives/algorithm.h"
#include "collectives/network/network_allreduce.h"
#include "core/dtype.h"

namespace ringfuse {
namespace {

// A message has the sums of up to half of the hosts.
constexpr std::size_t kCollectedBytes = 3 * kMessageBytes;

}  // namespace

bool HostSums::suits(const Context& context, std::size_t bytes) {
  const int hosts = context.topology.host_count();
  constexpr Algorithm kUsual = Algorithm::kRecursiveDoubling;
  return choose_allreduce(context, {}, bytes).algorithm == kUsual &&
         kHeadBytes + bytes * (hosts / 2) <= kMessageBytes &&
         double(bytes * (hosts - 1)) * context.costs.network_byte <
             cost_of(kUsual, context.costs, hosts, bytes);
}

// An exact integer average cannot be taken from the hosts' sums, which may have wrapped.
bool HostSums::suits(const Context& context, const Reduction& reduction) {
  return !is_integer(reduction.dtype) || reduction.divisor == 1 ||
         context.topology.largest_host() == 1;
}

void HostSums::begin(const Payload& payload, Sources local) {
  payload_ = payload;
  reduce(Levels(payload.reduction, context_.topology).within, local, sum_of(0), payload.count);
}

std::span<std::byte> HostSums::outgoing(int distance, bool whole) {
  return {collected_.reserve(kCollectedBytes), kHeadBytes + (whole ? bytes_at(distance) : 0)};
}

void HostSums::take_incoming(int distance) {
  std::memcpy(sum_of(distance), incoming().data() + kHeadBytes, bytes_at(distance));
}

void HostSums::finish(std::byte* result) {
  const Topology& topology = context_.topology;
  const int hosts = topology.host_count();
  by_host_.resize(hosts);
  for (int host = 0; host < hosts; ++host) {
    by_host_[host] = sum_of((topology.leaders().index - host + hosts) % hosts);
  }
  const Reduction between = Levels(payload_.reduction, topology).between;
  if (must_round_once(payload_.reduction)) {
    context_.sources.assign(by_host_.begin(), by_host_.end());
    reduce(between, context_.sources, result, payload_.count);
  } else {
    reduce_as_butterfly(between, by_host_, result, payload_.count);
  }
}

std::byte* HostSums::sum_of(int distance) {
  return collected_.reserve(kCollectedBytes) + kHeadBytes + distance * payload_.bytes();
}

std::size_t HostSums::bytes_at(int distance) const {
  return std::min(distance, context_.topology.host_count() - distance) * payload_.bytes();
}

}  // namespace ringfuse

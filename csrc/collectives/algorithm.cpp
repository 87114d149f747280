#include "collectives/algorithm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>
#include <limits>

#include "core/dtype.h"
#include "core/range.h"

namespace ringfuse {
namespace {

// The first of those that cost least.
Algorithm cheapest(std::initializer_list<Algorithm> candidates, const CostModel& costs, int members,
                   std::size_t bytes) {
  return *std::ranges::min_element(
      candidates, {}, [&](Algorithm each) { return cost_of(each, costs, members, bytes); });
}

}  // namespace

std::string_view name_of(Algorithm algorithm) {
  constexpr std::array<std::string_view, 15> kNames{"copy",
                                                    "with_header",
                                                    "one_shot",
                                                    "two_shot",
                                                    "zero_copy",
                                                    "single_copy",
                                                    "with_digest",
                                                    "recursive_doubling",
                                                    "halving_doubling",
                                                    "ring",
                                                    "direct",
                                                    "tree",
                                                    "chain",
                                                    "bruck",
                                                    "nccl"};
  return kNames.at(std::size_t(algorithm));
}

std::size_t chunk_bytes(Algorithm algorithm, const Pacing& pacing, int members) {
  if (algorithm == Algorithm::kRecursiveDoubling) return pacing.message_bytes;
  if (algorithm == Algorithm::kHalvingDoubling) {
    // Partners swap half of a chunk, but a guest sends all of it.
    return (std::has_single_bit(unsigned(members)) ? 2 : 1) * pacing.message_bytes;
  }
  return pacing.message_for(members) * members;
}

double cost_of(Algorithm algorithm, const CostModel& costs, int members, std::size_t bytes) {
  constexpr double kImpossible = std::numeric_limits<double>::infinity();
  const auto size = double(bytes);
  const double others = size * (members - 1) / members;
  if (algorithm == Algorithm::kOneShot) {
    return bytes > kWindowBytes ? kImpossible : costs.barrier + size * members * costs.host_byte;
  }
  if (algorithm == Algorithm::kTwoShot) {
    // One barrier more than its own two, since one-shot can travel with the agreement.
    return 3 * costs.barrier + 2 * others * costs.host_byte;
  }

  const auto cost = [&](double steps, double sent, double reduced) {
    return steps * costs.message + sent * costs.network_byte + reduced * costs.host_byte;
  };
  // How often the steps count. Half of a message's time is the processor's, which each chunk pays;
  // the other half is a wait, which the lanes share. The choice decides the rounding, so it must
  // not follow the measured pacing.
  const double chunks = std::max(1.0, size / double(chunk_bytes(algorithm, Pacing(), members)));
  const double waves = (chunks + std::max(1.0, chunks / double(kLanes))) / 2;
  const auto depth = double(std::bit_width(unsigned(members - 1)));
  // Beyond a power of two, ranks hand their values to a partner and get the result back.
  const double guests = std::has_single_bit(unsigned(members)) ? 0 : 1;
  const double levels = depth - guests;
  const double halves = size - size / std::bit_floor(unsigned(members));
  switch (algorithm) {
    case Algorithm::kRecursiveDoubling:
      return cost(waves * (levels + 2 * guests), size * (levels + 2 * guests), size * depth);
    case Algorithm::kHalvingDoubling:
      return cost(waves * 2 * depth, 2 * (halves + guests * size), halves + guests * size);
    case Algorithm::kRing:
      return cost(waves * 2 * (members - 1), 2 * others, others);
    case Algorithm::kTree:
      return cost(depth, size * depth, 0);
    case Algorithm::kChain:
      return cost(members - 1, size + std::min<double>(size, kMessageBytes) * (members - 2), 0);
    default:
      return kImpossible;
  }
}

Algorithm cheapest_between_hosts(const CostModel& costs, int hosts, std::size_t bytes) {
  return cheapest({Algorithm::kRecursiveDoubling, Algorithm::kRing, Algorithm::kHalvingDoubling},
                  costs, hosts, bytes);
}

bool must_round_once(const Reduction& reduction) {
  if (is_integer(reduction.dtype)) return reduction.divisor > 1;
  return is_half(reduction.dtype) &&
         (reduction.op == ReduceOp::kSum || reduction.op == ReduceOp::kProduct);
}

Route choose_allreduce(const Context& context, const Reduction& reduction, std::size_t bytes) {
  const Topology& topology = context.topology;
  if (topology.size() == 1) return {Algorithm::kCopy};
  if (topology.host_count() == 1) {
    return {cheapest({Algorithm::kOneShot, Algorithm::kTwoShot}, context.costs, topology.size(),
                     bytes)};
  }
  // An exact integer average can be rounded nowhere on its way, not even once a host.
  if (is_integer(reduction.dtype) && reduction.divisor > 1) return {Algorithm::kDirect};
  const bool two_level = topology.largest_host() > 1;
  if (must_round_once(reduction)) return {Algorithm::kDirect, two_level};
  if (context.force_ring) return {Algorithm::kRing};
  return {cheapest_between_hosts(context.costs, topology.host_count(), bytes), two_level};
}

Route choose_broadcast(const Context& context, std::size_t bytes) {
  const Topology& topology = context.topology;
  if (topology.size() == 1) return {Algorithm::kCopy};
  if (topology.host_count() == 1) return {Algorithm::kOneShot};
  if (context.force_ring) return {Algorithm::kChain};
  return {
      cheapest({Algorithm::kTree, Algorithm::kChain}, context.costs, topology.host_count(), bytes),
      topology.largest_host() > 1};
}

Route choose_allgather(const Context& context, std::size_t bytes) {
  const Topology& topology = context.topology;
  if (topology.size() == 1) return {Algorithm::kCopy};
  if (topology.host_count() == 1) return {Algorithm::kOneShot};
  // Both send as many bytes. Bruck's takes fewer steps, but holds the whole output and copies it.
  const int saved_steps = topology.size() - 1 - int(std::bit_width(unsigned(topology.size() - 1)));
  const bool pays = double(bytes) * context.costs.host_byte < saved_steps * context.costs.message;
  return {pays && bytes <= kLanes * kLargestChunkBytes && !context.force_ring ? Algorithm::kBruck
                                                                              : Algorithm::kRing};
}

Route choose_alltoall(const Context& context) {
  if (context.topology.size() == 1) return {Algorithm::kCopy};
  return {context.topology.host_count() == 1 ? Algorithm::kOneShot : Algorithm::kDirect};
}

}  // namespace ringfuse

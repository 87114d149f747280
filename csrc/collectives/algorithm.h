#pragma once

#include <cstddef>
#include <string_view>

#include "collectives/context.h"
#include "kernels/reduce.h"

namespace ringfuse {

enum class Algorithm {
  // One rank.
  kCopy,
  // One host.
  kWithHeader,
  kOneShot,
  kTwoShot,
  kZeroCopy,
  kSingleCopy,
  // Between hosts.
  kWithDigest,
  kRecursiveDoubling,
  kHalvingDoubling,
  kRing,
  kDirect,
  kTree,
  kChain,
  kBruck,
  // Between GPUs.
  kNccl,
};

struct Route {
  Algorithm algorithm;
  // Shared memory within each host, and `algorithm` between them.
  bool two_level = false;
  std::size_t wire_bytes = 0;  // What this rank sent through the transport.

  [[nodiscard]] bool uses_network() const { return algorithm >= Algorithm::kWithDigest; }
};

std::string_view name_of(Algorithm algorithm);

// The most bytes that one lane of the pipeline carries in an allreduce between `members`.
std::size_t chunk_bytes(Algorithm algorithm, const Pacing& pacing, int members);

// The model's microseconds for `bytes` on each of `members`: ranks of a host, or else hosts.
double cost_of(Algorithm algorithm, const CostModel& costs, int members, std::size_t bytes);

// Whether a rounding at each step between hosts would lose too much.
bool must_round_once(const Reduction& reduction);

// The cheapest allreduce between hosts that may round at each step.
Algorithm cheapest_between_hosts(const CostModel& costs, int hosts, std::size_t bytes);

// Each depends only on what all ranks know alike. `bytes` is the size of the output.
Route choose_allreduce(const Context& context, const Reduction& reduction, std::size_t bytes);
Route choose_broadcast(const Context& context, std::size_t bytes);
Route choose_allgather(const Context& context, std::size_t bytes);
Route choose_alltoall(const Context& context);

}  // namespace ringfuse

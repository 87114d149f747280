#include "collectives/algorithm.h"

#include <array>

#include "core/dtype.h"
#include "core/range.h"

namespace ringfuse {
namespace {

// Up to here a message's latency costs more than its bytes.
constexpr std::size_t kSmallOnNetwork = std::size_t{32} << 10;
// One-shot saves a meeting, but each rank reads every rank's whole input.
constexpr std::size_t kLargestOneShot = std::size_t{4} << 10;

bool is_small(const Context& context, std::size_t bytes) {
  return bytes <= kSmallOnNetwork && !context.force_ring;
}

}  // namespace

std::string_view name_of(Algorithm algorithm) {
  constexpr std::array<std::string_view, 11> kNames{
      "copy", "with_header", "one_shot", "two_shot", "recursive_doubling", "ring", "direct",
      "tree", "chain",       "bruck",    "nccl"};
  return kNames.at(std::size_t(algorithm));
}

Route choose_allreduce(const Context& context, const Reduction& reduction, std::size_t bytes) {
  const Topology& topology = context.topology;
  if (topology.size() == 1) return {Algorithm::kCopy};
  if (topology.host_count() == 1) {
    return {bytes <= kLargestOneShot ? Algorithm::kOneShot : Algorithm::kTwoShot};
  }
  // An exact integer average can be rounded nowhere on its way, not even once a host.
  if (is_integer(reduction.dtype) && reduction.divisor > 1) return {Algorithm::kDirect};
  const bool two_level = topology.largest_host() > 1;
  const bool rounds = reduction.op == ReduceOp::kSum || reduction.op == ReduceOp::kProduct;
  if (is_half(reduction.dtype) && rounds) return {Algorithm::kDirect, two_level};
  return {is_small(context, bytes) ? Algorithm::kRecursiveDoubling : Algorithm::kRing, two_level};
}

Route choose_broadcast(const Context& context, std::size_t bytes) {
  const Topology& topology = context.topology;
  if (topology.size() == 1) return {Algorithm::kCopy};
  if (topology.host_count() == 1) return {Algorithm::kOneShot};
  return {is_small(context, bytes) ? Algorithm::kTree : Algorithm::kChain,
          topology.largest_host() > 1};
}

Route choose_allgather(const Context& context, std::size_t bytes) {
  const Topology& topology = context.topology;
  if (topology.size() == 1) return {Algorithm::kCopy};
  if (topology.host_count() == 1) return {Algorithm::kOneShot};
  // The ring takes p - 1 steps, so with many ranks it needs more bytes to pay.
  constexpr std::size_t kRanksPerSmall = 8;
  const bool small = is_small(context, bytes / divide_up(topology.size(), kRanksPerSmall));
  return {small ? Algorithm::kBruck : Algorithm::kRing};
}

Route choose_alltoall(const Context& context) {
  if (context.topology.size() == 1) return {Algorithm::kCopy};
  return {context.topology.host_count() == 1 ? Algorithm::kOneShot : Algorithm::kDirect};
}

}  // namespace ringfuse

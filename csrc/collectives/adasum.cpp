// Each rank collects one shard of every rank's vector, and combines those as the binary tree would,
// in float64. Only the dot products travel between the levels, so the bytes are a ring's.
#include "core/adasum.h"

#include <algorithm>

#include "collectives/collectives.h"

namespace ringfuse {
namespace {

// Where a tensor lies in a shard.
Range within(Range shard, Range tensor) {
  const std::size_t begin = std::clamp(tensor.begin, shard.begin, shard.end());
  return {begin - shard.begin, std::clamp(tensor.end(), shard.begin, shard.end()) - begin};
}

// Leaves adasum(vectors[i], vectors[i + distance]) in vectors[i], for each pair of the level.
void combine_level(Context& context, std::span<double* const> vectors, std::size_t distance,
                   std::span<const Range> tensors) {
  const auto for_each_pair = [&](auto visit) {
    std::size_t pair = 0;
    for (std::size_t i = 0; i < vectors.size(); i += 2 * distance) {
      for (const Range tensor : tensors) {
        visit(pair++, vectors[i] + tensor.begin, vectors[i + distance] + tensor.begin,
              tensor.count);
      }
    }
  };
  std::vector<AdasumDots> dots(vectors.size() / (2 * distance) * tensors.size());
  for_each_pair([&](std::size_t pair, const double* a, const double* b, std::size_t count) {
    AdasumDots sums;
    for (std::size_t i = 0; i < count; ++i) sums.add(a[i], b[i]);
    dots[pair] = sums;
  });
  allreduce_values(context, ReduceOp::kSum,
                   std::span(reinterpret_cast<double*>(dots.data()), 3 * dots.size()));
  for_each_pair([&](std::size_t pair, double* a, const double* b, std::size_t count) {
    const double of_a = dots[pair].weight_of_a();
    const double of_b = dots[pair].weight_of_b();
    for (std::size_t i = 0; i < count; ++i) a[i] = of_a * a[i] + of_b * b[i];
  });
}

}  // namespace

Route adasum(Context& context, const Fused& input, const Fused& output,
             std::span<const Range> tensors, double scale) {
  const std::size_t ranks = context.topology.size();
  const Range shard = input.all().part(context.topology.rank(), ranks);
  auto* memory =
      reinterpret_cast<double*>(context.shards.reserve((ranks + 1) * shard.count * sizeof(double)));
  const TensorView shards = TensorView::of(memory, ranks * shard.count);

  std::vector<double*> vectors;
  std::vector<Fused> outgoing;
  std::vector<Fused> incoming;
  std::vector<Fused> gathered;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    vectors.push_back(memory + rank * shard.count);
    outgoing.push_back(input.part(input.all().part(rank, ranks)));
    incoming.emplace_back(input.dtype()).append(shards, {rank * shard.count, shard.count});
    gathered.push_back(output.part(output.all().part(rank, ranks)));
  }
  const Route route = alltoall(context, outgoing, incoming, outgoing[0].count());

  std::vector<Range> pieces;
  for (const Range tensor : tensors) pieces.push_back(within(shard, tensor));
  for (std::size_t distance = 1; distance < ranks; distance *= 2) {
    combine_level(context, vectors, distance, pieces);
  }

  Fused result(input.dtype(), scale);
  result.append(shards, {0, shard.count});
  // The others' copies are read from this rank's block, which a stand-in's output would not keep.
  Fused own(input.dtype());
  own.append(reinterpret_cast<std::byte*>(memory + ranks * shard.count), shard.count);
  std::swap(own, gathered[context.topology.rank()]);
  allgather(context, result, gathered);
  gathered[context.topology.rank()].copy_to(own, context.spare(), kSliceBytes);
  return route;
}

}  // namespace ringfuse

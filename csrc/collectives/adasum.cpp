// Each rank collects one shard of every rank's vector, and combines those as the binary tree would,
// in float64. Only the dot products travel between the levels, so the bytes are a ring's. The
// shards wait in the output, which has just the room, and each level goes through them anew.
#include "core/adasum.h"

#include <algorithm>

#include "collectives/collectives.h"
#include "kernels/convert.h"

namespace ringfuse {
namespace {

constexpr std::size_t kChunkLength = std::size_t{256} << 10;

// Where a tensor lies in a shard.
Range within(Range shard, Range tensor) {
  const std::size_t begin = std::clamp(tensor.begin, shard.begin, shard.end());
  return {begin - shard.begin, std::clamp(tensor.end(), shard.begin, shard.end()) - begin};
}

class Adasum {
 public:
  Adasum(Context& context, const Fused& output, std::span<const Range> tensors)
      : context_(context),
        output_(output),
        store_(output),
        tensors_(tensors),
        ranks_(context.topology.size()),
        length_(divide_up(std::min(kChunkLength, output.count()), ranks_) * ranks_) {
    if (output.drops_writes()) {
      own_store_ = TensorView::allocate(output.dtype(), {std::int64_t(output.count())});
      store_ = Fused(output.dtype());
      store_.append(own_store_);
    }
    const std::size_t wide_bytes = length_ * sizeof(double);
    std::byte* memory = context.shards.reserve(wide_bytes + 2 * length_ * output.element());
    vectors_ = reinterpret_cast<double*>(memory);
    last_shards_ = memory + wide_bytes;
    staged_ = last_shards_ + length_ * output.element();
  }

  Route collect(const Fused& input, Range chunk) {
    const std::size_t count = shard_of(chunk).count;
    std::vector<Fused> outgoing;
    std::vector incoming(ranks_, Fused(input.dtype()));
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      outgoing.push_back(input.part(chunk.part(rank, ranks_)));
      incoming[rank].append(last_shards_ + rank * count * input.element(), count);
    }
    const Route route = alltoall(context_, outgoing, incoming, outgoing[0].count());
    if (!is_last(chunk)) store_.scatter(chunk, last_shards_);
    return route;
  }

  // Finds the weights of the tree's next level.
  void add_level() {
    const std::size_t distance = std::size_t{1} << levels_.size();
    std::vector<AdasumDots> dots(ranks_ / (2 * distance) * tensors_.size());
    for (const Range chunk : chunks()) {
      combine(chunk);
      for_each_pair(chunk, distance,
                    [&](std::size_t pair, const double* a, const double* b, std::size_t count) {
                      AdasumDots sums;
                      for (std::size_t i = 0; i < count; ++i) sums.add(a[i], b[i]);
                      dots[pair] += sums;
                    });
    }
    allreduce_values(context_, ReduceOp::kSum,
                     std::span(reinterpret_cast<double*>(dots.data()), 3 * dots.size()));
    levels_.push_back(std::move(dots));
  }

  void deliver(Range chunk, double scale) {
    combine(chunk);
    const TensorView combined = TensorView::of(vectors_, shard_of(chunk).count);
    Fused result(output_.dtype(), scale);
    result.append(combined);
    std::vector gathered(ranks_, Fused(output_.dtype()));
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      const Range part = Range{0, chunk.count}.part(rank, ranks_);
      gathered[rank].append(staged_ + part.begin * output_.element(), part.count);
    }
    allgather(context_, result, gathered);
    output_.scatter(chunk, staged_);
  }

  [[nodiscard]] Slices chunks() const { return output_.all().slices(length_); }

 private:
  [[nodiscard]] Range shard_of(Range chunk) const {
    return chunk.part(context_.topology.rank(), ranks_);
  }
  // Its shards may not fit its part of the output.
  [[nodiscard]] bool is_last(Range chunk) const { return chunk.end() == output_.count(); }

  template <class Visit>
  void for_each_pair(Range chunk, std::size_t distance, Visit visit) const {
    const Range shard = shard_of(chunk);
    std::size_t pair = 0;
    for (std::size_t i = 0; i < ranks_; i += 2 * distance) {
      for (const Range tensor : tensors_) {
        const Range piece = within(shard, tensor);
        double* a = vectors_ + i * shard.count + piece.begin;
        visit(pair++, a, a + distance * shard.count, piece.count);
      }
    }
  }

  // Takes a chunk's shards through the levels so far. A pair's result replaces its first vector.
  void combine(Range chunk) {
    const std::byte* shards = is_last(chunk) ? last_shards_ : store_.read(chunk, staged_);
    convert(output_.dtype(), shards, DType::kFloat64, reinterpret_cast<std::byte*>(vectors_),
            ranks_ * shard_of(chunk).count);
    for (std::size_t level = 0; level < levels_.size(); ++level) {
      for_each_pair(chunk, std::size_t{1} << level,
                    [&](std::size_t pair, double* a, const double* b, std::size_t count) {
                      const double of_a = levels_[level][pair].weight_of_a();
                      const double of_b = levels_[level][pair].weight_of_b();
                      for (std::size_t i = 0; i < count; ++i) a[i] = of_a * a[i] + of_b * b[i];
                    });
    }
  }

  Context& context_;
  const Fused& output_;
  Fused store_;
  TensorView own_store_;  // A rank that has joined has no output.
  std::span<const Range> tensors_;
  std::size_t ranks_;
  std::size_t length_;
  double* vectors_;
  std::byte* last_shards_;
  std::byte* staged_;
  std::vector<std::vector<AdasumDots>> levels_;
};

}  // namespace

Route adasum(Context& context, const Fused& input, const Fused& output,
             std::span<const Range> tensors, double scale) {
  Route route = choose_alltoall(context);
  Adasum adasum(context, output, tensors);
  for (const Range chunk : adasum.chunks()) route = adasum.collect(input, chunk);
  for (int ranks = context.topology.size(); ranks > 1; ranks /= 2) adasum.add_level();
  for (const Range chunk : adasum.chunks()) adasum.deliver(chunk, scale);
  return route;
}

}  // namespace ringfuse

#include "collectives/network/shard.h"

#include <algorithm>

#include "core/hash.h"

namespace ringfuse {

void Shard::append(const TensorView& input, Range elements, const TensorView& output,
                   std::size_t to, std::uint64_t seed) {
  if (elements.empty()) return;
  runs_.push_back({count(), seed});
  input_.append(input, elements);
  output_.append(output, {to, elements.count});
  pad_to_multiple_of(Codec::kBlock);
}

void Shard::pad_to_multiple_of(std::size_t count) {
  const std::size_t missing = divide_up(input_.count(), count) * count - input_.count();
  input_.pad(missing);
  output_.pad(missing);
}

std::byte* Shard::encode(Codec codec, int distance, Range range, const std::byte* floats,
                         std::byte* coded) const {
  const auto pair = std::uint64_t(distance + 1) / 2;
  auto next = std::ranges::upper_bound(runs_, range.begin, {}, &Run::begin);
  for (std::size_t at = range.begin; at < range.end();) {
    const Run& run = next[-1];
    const std::size_t end =
        next == runs_.end() ? range.end() : std::min(range.end(), next++->begin);
    const std::uint64_t seed = Hash().add(run.seed).add(pair).value();
    coded = codec.encode(floats + (at - range.begin) * sizeof(float), coded, end - at,
                         {seed + (at - run.begin) / Codec::kBlock, distance % 2 == 0});
    at = end;
  }
  return coded;
}

}  // namespace ringfuse

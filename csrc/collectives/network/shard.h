#pragma once

#include <cstdint>
#include <vector>

#include "collectives/fused.h"
#include "kernels/codec.h"

namespace ringfuse {

// What one owner adds up in a quantized sum: runs of tensors, as float32. Each run is padded to
// whole blocks and has its own seed, so its result does not depend on what else is there.
class Shard {
 public:
  explicit Shard(double prescale) : input_(DType::kFloat32, prescale), output_(DType::kFloat32) {}

  // The result goes to `output`, from its element `to` on. All must outlive this object.
  void append(const TensorView& input, Range elements, const TensorView& output, std::size_t to,
              std::uint64_t seed);
  void pad_to_multiple_of(std::size_t count);

  [[nodiscard]] const Fused& input() const { return input_; }
  [[nodiscard]] const Fused& output() const { return output_; }
  [[nodiscard]] std::size_t count() const { return input_.count(); }

  // `floats` stand for `range`. Returns the end of what it wrote. Senders at a `distance` from the
  // owner of 1 and 2, 3 and 4, and so on, round in antithetic pairs. The owner is in none: the sum
  // that it rounds depends on the others' draws, so sharing one would bias it.
  std::byte* encode(Codec codec, int distance, Range range, const std::byte* floats,
                    std::byte* coded) const;

 private:
  struct Run {
    std::size_t begin;
    std::uint64_t seed;
  };

  Fused input_;
  Fused output_;
  std::vector<Run> runs_;
};

}  // namespace ringfuse

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/reduce.h"

namespace ringfuse {

// Quantizes float32 in blocks. Each is a bfloat16 scale and then a signed code for each value,
// which is rounded up or down at random so that its expectation is the value. Zeros, infinities and
// NaNs are kept. A block of zeros, as most of an embedding's gradient is, is only a scale of 0.
// The bytes depend on neither the instruction set nor the floating-point mode.
struct Codec {
  static constexpr std::size_t kBlock = 64;

  int bits;  // 8 or 4.

  [[nodiscard]] constexpr std::size_t block_bytes() const { return 2 + kBlock * bits / 8; }
  // At most. Here and below, `count` is a multiple of `kBlock`.
  [[nodiscard]] constexpr std::size_t bytes_for(std::size_t count) const {
    return count / kBlock * block_bytes();
  }

  // The rounding of block i depends on `seed + i` alone. An antithetic one rounds up where the
  // plain one of that seed tends to round down, so that their errors partly cancel.
  struct Dither {
    std::uint64_t seed;
    bool antithetic = false;
  };

  // These return the end of the blocks in `coded`.
  std::byte* encode(const std::byte* floats, std::byte* coded, std::size_t count,
                    Dither dither) const;
  const std::byte* decode(const std::byte* coded, std::byte* floats, std::size_t count) const;
  const std::byte* decode_and_add(const std::byte* coded, std::byte* floats,
                                  std::size_t count) const;
  // Their sum, divided and scaled, in one pass.
  using Pair = std::array<const std::byte*, 2>;
  Pair decode_sum(Pair coded, const Reduction& reduction, std::byte* floats,
                  std::size_t count) const;
};

}  // namespace ringfuse

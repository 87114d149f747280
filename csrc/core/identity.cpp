#include "core/identity.h"

#include <array>

#include "core/dtype.h"

namespace ringfuse {
namespace {

struct FloatBits {
  std::uint64_t one;
  std::uint64_t infinity;
};

// float16, bfloat16, float32 and float64.
constexpr std::array<FloatBits, 4> kFloats{{{0x3c00, 0x7c00},
                                            {0x3f80, 0x7f80},
                                            {0x3f800000, 0x7f800000},
                                            {0x3ff0000000000000, 0x7ff0000000000000}}};

}  // namespace

std::uint64_t identity_bits(DType dtype, ReduceOp op) {
  if (op != ReduceOp::kMin && op != ReduceOp::kMax && op != ReduceOp::kProduct) return 0;
  const std::uint64_t sign = std::uint64_t{1} << (8 * size_of(dtype) - 1);
  if (is_real_float(dtype)) {
    const FloatBits& bits = kFloats.at(std::size_t(dtype) - std::size_t(DType::kFloat16));
    if (op == ReduceOp::kProduct) return bits.one;
    return op == ReduceOp::kMin ? bits.infinity : sign | bits.infinity;
  }
  if (op == ReduceOp::kProduct) return 1;
  const std::uint64_t lowest = is_signed_integer(dtype) ? sign : 0;
  return op == ReduceOp::kMax ? lowest : ~lowest & (2 * sign - 1);
}

}  // namespace ringfuse

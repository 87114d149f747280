#pragma once

#include "ringfuse/tensor.h"

namespace ringfuse {

constexpr bool is_integer(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }
constexpr bool is_signed_integer(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kInt16 || dtype == DType::kInt32 ||
         dtype == DType::kInt64;
}
constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}
constexpr bool is_real_float(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
}
constexpr bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

// A complex element is two scalars of this dtype, and any other is one.
constexpr DType scalar_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

constexpr DType unsigned_of_size(std::size_t bytes) {
  if (bytes <= 2) return bytes == 1 ? DType::kUInt8 : DType::kUInt16;
  return bytes == 4 ? DType::kUInt32 : DType::kUInt64;
}

}  // namespace ringfuse

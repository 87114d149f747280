#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/host_device.h"
#include "ringfuse/tensor.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ringfuse::cuda {

// A 16-bit float. The GPU converts in one instruction; a CPU does so only to test the kernels.
template <int kFractionBits>
struct SmallFloat {
  static constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
  static constexpr int kInfinity = (2 * kBias + 1) << kFractionBits;

  SmallFloat() = default;

  // Rounds to nearest even.
  template <class Real>
  RINGFUSE_HOST_DEVICE explicit SmallFloat(Real value) : bits(0x7fff) {
#ifdef __CUDA_ARCH__
    bits = kFractionBits == 10 ? __half_as_ushort(__half(value))
                               : __bfloat16_as_ushort(__nv_bfloat16(value));
#else
    if (std::isnan(value)) return;
    const double magnitude = std::fmin(std::fabs(value), std::ldexp(1., kBias + 1));
    const int exponent = std::ilogb(std::fmax(magnitude, std::ldexp(1., 1 - kBias)));
    const int steps = int(std::nearbyint(std::ldexp(magnitude, kFractionBits - exponent)));
    bits = (((exponent + kBias - 1) << kFractionBits) + steps) | (std::signbit(value) ? 0x8000 : 0);
#endif
  }

  RINGFUSE_HOST_DEVICE operator float() const {
#ifdef __CUDA_ARCH__
    return kFractionBits == 10 ? __half2float(__ushort_as_half(bits))
                               : __bfloat162float(__ushort_as_bfloat16(bits));
#else
    const int rest = bits & 0x7fff;
    const int exponent = rest >> kFractionBits == 0 ? 1 : rest >> kFractionBits;
    const float magnitude = rest > kInfinity ? NAN
                            : rest == kInfinity
                                ? INFINITY
                                : std::ldexp(float(rest - ((exponent - 1) << kFractionBits)),
                                             exponent - kBias - kFractionBits);
    return bits == rest ? magnitude : -magnitude;
#endif
  }

  std::uint16_t bits;
};

using Float16 = SmallFloat<10>;
using BFloat16 = SmallFloat<7>;

// `value * scale` as a `To`. An integer is only ever copied.
template <class To, class From>
RINGFUSE_HOST_DEVICE To scaled(From value, double scale) {
  if constexpr (std::is_integral_v<From>) {
    return value;
  } else {
    using Real = std::conditional_t<sizeof(From) == 8 || sizeof(To) == 8, double, float>;
    return To(Real(value) * Real(scale));
  }
}

// Each calls `visit` with a value of the C++ type that stands for `dtype`.

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
RINGFUSE_HOST_DEVICE void visit_float(DType dtype, Visit visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat32) return visit(float{});
  visit(double{});
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
RINGFUSE_HOST_DEVICE void visit_integer(DType dtype, Visit visit) {
  if (dtype == DType::kInt8) return visit(std::int8_t{});
  if (dtype == DType::kUInt8) return visit(std::uint8_t{});
  if (dtype == DType::kInt16) return visit(std::int16_t{});
  if (dtype == DType::kUInt16) return visit(std::uint16_t{});
  if (dtype == DType::kInt32) return visit(std::int32_t{});
  if (dtype == DType::kUInt32) return visit(std::uint32_t{});
  if (dtype == DType::kInt64) return visit(std::int64_t{});
  visit(std::uint64_t{});
}

}  // namespace ringfuse::cuda

#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ringfuse/export.h"

namespace ringfuse {

enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

/// The values are Horovod's.
enum class ReduceOp : std::uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct };

/// The `gpu` of a tensor in host memory.
inline constexpr int kHost = -1;

/// A `cudaStream_t`. Null is the legacy default stream.
using Stream = void*;

RINGFUSE_API std::size_t size_of(DType dtype);
RINGFUSE_API std::string_view name_of(DType dtype);
RINGFUSE_API std::string_view name_of(ReduceOp op);

/// The `DType` of a C++ arithmetic or complex type.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_integral_v<T>) {
    constexpr bool kSigned = std::is_signed_v<T>;
    if constexpr (sizeof(T) == 1) return kSigned ? DType::kInt8 : DType::kUInt8;
    if constexpr (sizeof(T) == 2) return kSigned ? DType::kInt16 : DType::kUInt16;
    if constexpr (sizeof(T) == 4) return kSigned ? DType::kInt32 : DType::kUInt32;
    return kSigned ? DType::kInt64 : DType::kUInt64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::kComplex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "Ringfuse has no DType for this type");
    return DType::kComplex128;
  }
}

/// Describes a tensor. Ranks pair elements in row-major order of `shape`, so their strides may
/// differ.
struct RINGFUSE_API TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;
  /// In bytes, one per dimension, and may be negative. Empty means dense and row-major.
  std::vector<std::int64_t> strides;
  /// Optional. An operation holds it while it is pending, and may drop it on any thread. Without
  /// it, the caller keeps `data` alive until the operation is complete.
  std::shared_ptr<void> owner;
  /// The CUDA device that `data` is on. An operation there comes after the work that `stream` has
  /// at submission, and a wait puts the stream's later work after the operation. `owner` is then
  /// held until the GPU has finished.
  int gpu = kHost;
  Stream stream = nullptr;
  /// Optional. The name of a type that `DType` lacks, such as "float8_e5m2", whose bytes `dtype`
  /// stands for. Ranks must agree on it, and it cannot be reduced. The text must outlive the call's
  /// handle.
  std::string_view opaque_type{};
  /// Says that dropping `owner` frees the memory in the order of `stream`, as the allocators of
  /// PyTorch and CuPy do. A wait on that stream then drops it at once.
  bool stream_ordered = false;

  /// A one-dimensional view of `count` elements.
  template <class T>
  static TensorView of(T* data, std::size_t count) {
    using Element = std::remove_const_t<T>;
    return {const_cast<Element*>(data), dtype_of<Element>(), {std::int64_t(count)}, {}, {}};
  }

  /// A dense view that owns new, uninitialised host memory.
  static TensorView allocate(DType dtype, std::vector<std::int64_t> shape);

  [[nodiscard]] std::size_t count() const {
    std::size_t product = 1;
    for (const std::int64_t extent : shape) product *= std::size_t(extent);
    return product;
  }
  [[nodiscard]] std::size_t bytes() const { return count() * size_of(dtype); }
};

}  // namespace ringfuse

// The integer reductions. Highway lacks several of these operations at some widths, so they are
// plain loops that the compiler vectorises for each of Highway's instruction sets.
#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

#include "kernels/typed.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce_integer.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ringfuse::HWY_NAMESPACE {
namespace {

__extension__ using Int128 = __int128;

constexpr std::size_t kBlock = 512;

template <ReduceOp kOp, class Total>
HWY_INLINE Total combine(Total a, Total b) {
  if constexpr (kOp == ReduceOp::kMin) {
    return b < a ? b : a;
  } else if constexpr (kOp == ReduceOp::kMax) {
    return b > a ? b : a;
  } else if constexpr (kOp == ReduceOp::kAverage) {
    return a + b;  // `Total` is wide enough.
  } else if constexpr (kOp == ReduceOp::kSum) {
    return Total(std::uint64_t(a) + std::uint64_t(b));
  } else {
    return Total(std::uint64_t(a) * std::uint64_t(b));
  }
}

template <class T>
HWY_INLINE T saturate(double value) {
  using Limits = std::numeric_limits<T>;
  if (value >= double(Limits::max())) return Limits::max();
  return value <= double(Limits::min()) ? Limits::min() : T(value);
}

template <class T, class Total, ReduceOp kOp>
void reduce_blocks(const Reduction& reduction, Sources sources, Results results,
                   std::size_t count) {
  const int divisor = reduction.divisor;
  const double scale = reduction.scale;
  std::array<Total, kBlock> totals;  // NOLINT(*-member-init): written before it is read
  for (std::size_t at = 0; at < count; at += kBlock) {
    const std::size_t length = std::min(kBlock, count - at);
    std::copy_n(reinterpret_cast<const T*>(sources[0]) + at, length, totals.begin());
    for (const std::byte* source : sources.subspan(1)) {
      const T* values = reinterpret_cast<const T*>(source) + at;
      for (std::size_t i = 0; i < length; ++i)
        totals[i] = combine<kOp, Total>(totals[i], values[i]);
    }
    T* out = reinterpret_cast<T*>(results[0]) + at;
    if (scale != 1) {
      for (std::size_t i = 0; i < length; ++i) {
        out[i] = saturate<T>(double(totals[i]) / divisor * scale);
      }
    } else if constexpr (kOp == ReduceOp::kAverage) {
      for (std::size_t i = 0; i < length; ++i) out[i] = T(totals[i] / divisor);
    } else {
      std::copy_n(totals.begin(), length, out);
    }
    for (std::byte* result : results.subspan(1)) {
      std::copy_n(out, length, reinterpret_cast<T*>(result) + at);
    }
  }
}

template <class T>
void reduce_as(const Reduction& reduction, Sources sources, Results results, std::size_t count) {
  using Wide = std::conditional_t<sizeof(T) == 8, Int128, std::int64_t>;
  switch (reduction.divisor > 1 ? ReduceOp::kAverage : reduction.op) {
    case ReduceOp::kAverage:
      return reduce_blocks<T, Wide, ReduceOp::kAverage>(reduction, sources, results, count);

    case ReduceOp::kMin:
      return reduce_blocks<T, T, ReduceOp::kMin>(reduction, sources, results, count);
    case ReduceOp::kMax:
      return reduce_blocks<T, T, ReduceOp::kMax>(reduction, sources, results, count);
    case ReduceOp::kProduct:
      return reduce_blocks<T, T, ReduceOp::kProduct>(reduction, sources, results, count);
    default:
      return reduce_blocks<T, T, ReduceOp::kSum>(reduction, sources, results, count);
  }
}

void reduce_integers(const Reduction& reduction, Sources sources, Results results,
                     std::size_t count) {
  switch (reduction.dtype) {
    case DType::kInt8:
      return reduce_as<std::int8_t>(reduction, sources, results, count);
    case DType::kUInt8:
      return reduce_as<std::uint8_t>(reduction, sources, results, count);
    case DType::kInt16:
      return reduce_as<std::int16_t>(reduction, sources, results, count);
    case DType::kUInt16:
      return reduce_as<std::uint16_t>(reduction, sources, results, count);
    case DType::kInt32:
      return reduce_as<std::int32_t>(reduction, sources, results, count);
    case DType::kUInt32:
      return reduce_as<std::uint32_t>(reduction, sources, results, count);
    case DType::kInt64:
      return reduce_as<std::int64_t>(reduction, sources, results, count);
    default:
      return reduce_as<std::uint64_t>(reduction, sources, results, count);
  }
}

}  // namespace
}  // namespace ringfuse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfuse {

HWY_EXPORT(reduce_integers);

void dispatch_integers(const Reduction& reduction, Sources sources, Results results,
                       std::size_t count) {
  HWY_DYNAMIC_DISPATCH(reduce_integers)(reduction, sources, results, count);
}

}  // namespace ringfuse
#endif

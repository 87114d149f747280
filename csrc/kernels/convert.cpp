#include "kernels/convert.h"

#include <algorithm>
#include <array>

#include "kernels/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convert.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfuse::HWY_NAMESPACE {
namespace {

constexpr std::size_t kBlock = 1024;

template <class From, class To>
void recode(const void* from, void* to, std::size_t count, float scale) {
  const auto step = [&](auto d, std::size_t at) HWY_ATTR {
    const auto value = From::load(d, static_cast<const typename From::Stored*>(from) + at);
    To::store(d, hn::Mul(value, hn::Set(d, scale)), static_cast<typename To::Stored*>(to) + at);
  };
  const hn::ScalableTag<float> d;
  std::size_t at = 0;
  for (; at + hn::Lanes(d) <= count; at += hn::Lanes(d)) step(d, at);
  for (; at < count; ++at) step(hn::CappedTag<float, 1>(), at);
}

template <class From, class To>
void cast(const void* from, void* to, std::size_t count, double scale) {
  for (std::size_t i = 0; i < count; ++i) {
    static_cast<To*>(to)[i] = To(static_cast<const From*>(from)[i] * scale);
  }
}

void to_float32(DType dtype, const void* from, void* to, std::size_t count, double scale) {
  using Float32 = Native<float>;
  if (dtype == DType::kFloat64) return cast<double, float>(from, to, count, scale);
  if (dtype == DType::kFloat16) return recode<Float16, Float32>(from, to, count, float(scale));
  if (dtype == DType::kBFloat16) return recode<BFloat16, Float32>(from, to, count, float(scale));
  recode<Float32, Float32>(from, to, count, float(scale));
}

void from_float32(DType dtype, const void* from, void* to, std::size_t count, double scale) {
  using Float32 = Native<float>;
  if (dtype == DType::kFloat64) return cast<float, double>(from, to, count, scale);
  if (dtype == DType::kFloat16) return recode<Float32, Float16>(from, to, count, float(scale));
  recode<Float32, BFloat16>(from, to, count, float(scale));
}

void convert_floats(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
                    std::size_t count, double scale) {
  if (to_dtype == DType::kFloat32) return to_float32(from_dtype, from, to, count, scale);
  if (from_dtype == DType::kFloat32) return from_float32(to_dtype, from, to, count, scale);
  if (from_dtype == DType::kFloat64 && to_dtype == DType::kFloat64) {
    return cast<double, double>(from, to, count, scale);
  }
  std::array<float, kBlock> block;  // NOLINT(*-member-init): written before it is read
  for (std::size_t at = 0; at < count; at += kBlock) {
    const std::size_t length = std::min(kBlock, count - at);
    to_float32(from_dtype, from + at * size_of(from_dtype), block.data(), length, scale);
    from_float32(to_dtype, block.data(), to + at * size_of(to_dtype), length, 1);
  }
}

}  // namespace
}  // namespace ringfuse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfuse {

HWY_EXPORT(convert_floats);

void convert(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
             std::size_t count, double scale) {
  const DefaultFloatMode mode;
  HWY_DYNAMIC_DISPATCH(convert_floats)(from_dtype, from, to_dtype, to, count, scale);
}

}  // namespace ringfuse
#endif

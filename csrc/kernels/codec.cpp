#include "kernels/codec.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/hash.h"
#include "core/range.h"
#include "kernels/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/codec.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ringfuse::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kBlock = Codec::kBlock;
// Value i of a block has its code in word i % kWords, and the later values the higher bits. So
// shifts within a lane pack the codes, which is quicker than narrowing the lanes.
template <int kBits>
constexpr std::size_t kWords = kBlock / (32 / kBits);
template <int kBits>
using FloatsFor = hn::CappedTag<float, kWords<kBits>>;
template <int kBits>
using Codes = std::array<std::uint32_t, kWords<kBits>>;
using Floats = FloatsFor<8>;
using Ints = hn::RebindToSigned<Floats>;
using Block = std::array<float, kBlock>;

constexpr std::size_t kGroup = 16;  // Blocks.
// A few steps plus this is a float whose mantissa ends in them, in fixed point. Its last place is
// coarse enough to hide the error of a scale's inverse, so no value passes the largest code.
constexpr float kFixedPoint = 768;
constexpr int kFractionBits = 14;
constexpr std::int32_t kMagnitude = 0x7fff'ffff;
constexpr std::int32_t kLargestPowerOfTwo = 0x7f00'0000;
constexpr std::uint32_t kSmallestScale = 0x0080;  // The least that is normal, so it has an inverse.
// A scale's sign says that the block's outermost codes stand for infinities and NaN.
constexpr std::uint16_t kHasSpecials = 0x8000;

template <int kBits>
constexpr int kLargestCode = (1 << (kBits - 1)) - 1;

// One random word a block, times each of these odd numbers, gives each value a uniform one.
constexpr auto kMultipliers = [] {
  std::array<std::uint32_t, kBlock> multipliers{};
  for (std::size_t i = 0; i < kBlock; ++i)
    multipliers[i] = std::uint32_t(Hash().add(i).value()) | 1;
  return multipliers;
}();

HWY_INLINE float value_of(std::uint16_t scale) {
  return std::bit_cast<float>(std::uint32_t(scale & ~kHasSpecials) << 16);
}

template <int kBits>
HWY_INLINE std::size_t bytes_of_block(std::uint16_t scale) {
  return scale == 0 ? sizeof scale : Codec{kBits}.block_bytes();
}

// Tensors come from main memory, and the processor's own prefetching stops at each page. The
// address may lie past the end, which does no harm.
HWY_INLINE void prefetch_beyond(const float* block) {
  constexpr std::size_t kAhead = 2 * kGroup * kBlock;
  for (std::size_t at = 0; at < kBlock; at += 16) __builtin_prefetch(block + kAhead + at);
}

// As bits, in which NaNs are the largest.
HWY_INLINE std::int32_t largest_magnitude(const float* values) {
  auto largest = hn::Zero(Ints());
  for (std::size_t at = 0; at < kBlock; at += hn::Lanes(Floats())) {
    const auto bits = hn::BitCast(Ints(), hn::LoadU(Floats(), values + at));
    largest = hn::Max(largest, hn::And(bits, hn::Set(Ints(), kMagnitude)));
  }
  return hn::GetLane(hn::MaxOfLanes(Ints(), largest));
}

// Rounded up, as far as the largest code stays finite.
HWY_INLINE std::uint16_t scale_for(std::int32_t magnitude, float limit) {
  const auto largest = std::bit_cast<std::uint32_t>(std::numeric_limits<float>::max() / limit);
  const auto exact = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) / limit);
  return std::uint16_t(std::clamp((exact + 0xffff) >> 16, kSmallestScale, largest >> 16));
}

template <int kBits>
HWY_INLINE Codes<kBits> encode_in_range(const float* values, float inverse_scale,
                                        std::uint32_t random) {
  const FloatsFor<kBits> floats;
  const hn::RebindToUnsigned<FloatsFor<kBits>> words;
  Codes<kBits> codes;  // NOLINT(*-member-init): written before it is read
  for (std::size_t first = 0; first < kWords<kBits>; first += hn::Lanes(words)) {
    auto packed = hn::Zero(words);
    for (std::size_t at = first; at < first + kBlock; at += kWords<kBits>) {
      const auto steps = hn::Mul(hn::LoadU(floats, values + at), hn::Set(floats, inverse_scale));
      const auto fixed = hn::BitCast(words, hn::Add(steps, hn::Set(floats, kFixedPoint)));
      const auto word = hn::Mul(hn::LoadU(words, &kMultipliers[at]), hn::Set(words, random));
      const auto dithered = hn::Add(fixed, hn::ShiftRight<32 - kFractionBits>(word));
      const auto code = hn::ShiftLeft<32 - kFractionBits - kBits>(dithered);
      packed = hn::OrAnd(hn::ShiftRight<kBits>(packed), code, hn::Set(words, ~0U << (32 - kBits)));
    }
    hn::StoreU(packed, words, &codes[first]);
  }
  return codes;
}

// For a block with infinities or NaNs, or with values so large that no scale may reach them.
template <int kBits>
HWY_NOINLINE std::uint16_t encode_extremes(const float* values, std::uint32_t random,
                                           std::byte* codes) {
  constexpr int kLargest = kLargestCode<kBits>;
  Block all{};
  Block finite{};
  std::memcpy(all.data(), values, sizeof all);
  const auto is_special = [](float value) { return !std::isfinite(value); };
  std::ranges::replace_copy_if(all, finite.begin(), is_special, 0.F);
  const bool has_specials = std::ranges::any_of(all, is_special);
  const auto limit = float(has_specials ? kLargest - 1 : kLargest);
  const std::uint16_t scale = scale_for(largest_magnitude(finite.data()), limit);
  const float reach = limit * value_of(scale);
  for (float& value : finite) value = std::clamp(value, -reach, reach);

  Codes<kBits> packed = encode_in_range<kBits>(finite.data(), 1 / value_of(scale), random);
  for (std::size_t i = 0; i < kBlock; ++i) {
    if (!is_special(all[i])) continue;
    const int code = std::isnan(all[i]) ? -kLargest - 1 : all[i] > 0 ? kLargest : -kLargest;
    // Its place holds the code of a zero.
    packed[i % packed.size()] |= std::uint32_t(code) % (1U << kBits) << (i / packed.size() * kBits);
  }
  std::memcpy(codes, packed.data(), sizeof packed);
  return has_specials ? scale | kHasSpecials : scale;
}

// A scale takes two divisions in a row, so those of several blocks are found before any is used.
template <int kBits>
std::byte* encode_as(const float* values, std::byte* coded, std::size_t count,
                     Codec::Dither dither) {
  std::array<std::int32_t, kGroup> magnitudes{};
  std::array<std::uint16_t, kGroup> scales{};
  std::array<float, kGroup> inverses{};
  for (const Range group : Range{0, count / kBlock}.slices(kGroup)) {
    for (std::size_t i = 0; i < group.count; ++i) {
      magnitudes[i] = largest_magnitude(values + i * kBlock);
    }
    for (std::size_t i = 0; i < kGroup; ++i) {
      scales[i] = scale_for(magnitudes[i], kLargestCode<kBits>);
      inverses[i] = 1 / value_of(scales[i]);
    }
    for (std::size_t i = 0; i < group.count; ++i) {
      prefetch_beyond(values);
      const auto drawn = std::uint32_t(Hash().add(dither.seed++).value());
      const std::uint32_t random = dither.antithetic ? -drawn : drawn;  // Each fraction f is 1 - f.
      std::byte* codes = coded + sizeof scales[i];
      if (magnitudes[i] == 0) {
        scales[i] = 0;
      } else if (HWY_LIKELY(magnitudes[i] < kLargestPowerOfTwo)) {
        const Codes<kBits> packed = encode_in_range<kBits>(values, inverses[i], random);
        std::memcpy(codes, packed.data(), sizeof packed);
      } else {
        scales[i] = encode_extremes<kBits>(values, random, codes);
      }
      std::memcpy(coded, &scales[i], sizeof scales[i]);
      values += kBlock;
      coded += bytes_of_block<kBits>(scales[i]);
    }
  }
  return coded;
}

template <int kBits, bool kAdds, bool kSpecials>
HWY_INLINE void decode_block(float scale, const std::byte* codes, float* values) {
  const FloatsFor<kBits> floats;
  const hn::RebindToSigned<FloatsFor<kBits>> ints;
  for (std::size_t first = 0; first < kWords<kBits>; first += hn::Lanes(ints)) {
    std::array<std::int32_t, hn::MaxLanes(ints)> aligned;  // NOLINT(*-member-init): as above
    std::memcpy(aligned.data(), codes + first * sizeof aligned[0],
                hn::Lanes(ints) * sizeof aligned[0]);
    auto packed = hn::LoadU(ints, aligned.data());
    for (int place = 32 / kBits - 1; place >= 0; --place) {
      const auto steps = hn::ConvertTo(floats, hn::ShiftRight<32 - kBits>(packed));
      packed = hn::ShiftLeft<kBits>(packed);
      auto value = hn::Mul(steps, hn::Set(floats, scale));  // Exact.
      if constexpr (kSpecials) {
        using Limits = std::numeric_limits<float>;
        const auto largest = hn::Set(floats, kLargestCode<kBits>);
        const auto infinity = hn::CopySign(hn::Set(floats, Limits::infinity()), steps);
        value = hn::IfThenElse(hn::Eq(hn::Abs(steps), largest), infinity, value);
        value = hn::IfThenElse(hn::Gt(hn::Abs(steps), largest),
                               hn::Set(floats, Limits::quiet_NaN()), value);
      }
      float* to = values + first + place * kWords<kBits>;
      if constexpr (kAdds) value = hn::Add(hn::LoadU(floats, to), value);
      hn::StoreU(value, floats, to);
    }
  }
}

template <int kBits, bool kAdds>
HWY_INLINE const std::byte* decode_next(const std::byte* coded, float* values) {
  std::uint16_t scale = 0;
  std::memcpy(&scale, coded, sizeof scale);
  const std::byte* codes = coded + sizeof scale;
  if (scale == 0) {
    if constexpr (!kAdds) std::memset(values, 0, sizeof(Block));
  } else if (HWY_UNLIKELY((scale & kHasSpecials) != 0)) {
    decode_block<kBits, kAdds, true>(value_of(scale), codes, values);
  } else {
    decode_block<kBits, kAdds, false>(value_of(scale), codes, values);
  }
  return coded + bytes_of_block<kBits>(scale);
}

template <int kBits, bool kAdds>
const std::byte* decode_as(const std::byte* coded, float* values, std::size_t count) {
  for (std::size_t at = 0; at < count; at += kBlock) {
    prefetch_beyond(values + at);
    coded = decode_next<kBits, kAdds>(coded, values + at);
  }
  return coded;
}

template <int kBits>
Codec::Pair decode_sum_as(Codec::Pair coded, float factor, float* values, std::size_t count) {
  for (std::size_t at = 0; at < count; at += kBlock) {
    prefetch_beyond(values + at);
    HWY_ALIGN Block sum;  // NOLINT(*-member-init): written before it is read
    coded[0] = decode_next<kBits, false>(coded[0], sum.data());
    coded[1] = decode_next<kBits, true>(coded[1], sum.data());
    const FloatsFor<kBits> floats;
    for (std::size_t i = 0; i < kBlock; i += hn::Lanes(floats)) {
      const auto scaled = hn::Mul(hn::Load(floats, &sum[i]), hn::Set(floats, factor));
      hn::StoreU(scaled, floats, values + at + i);
    }
  }
  return coded;
}

std::byte* encode_blocks(int bits, const std::byte* floats, std::byte* coded, std::size_t count,
                         Codec::Dither dither) {
  const auto* values = reinterpret_cast<const float*>(floats);
  return (bits == 8 ? encode_as<8> : encode_as<4>)(values, coded, count, dither);
}

const std::byte* decode_blocks(int bits, bool adds, const std::byte* coded, std::byte* floats,
                               std::size_t count) {
  auto* values = reinterpret_cast<float*>(floats);
  if (adds) return (bits == 8 ? decode_as<8, true> : decode_as<4, true>)(coded, values, count);
  return (bits == 8 ? decode_as<8, false> : decode_as<4, false>)(coded, values, count);
}

Codec::Pair decode_sum_of_blocks(int bits, Codec::Pair coded, const Reduction& reduction,
                                 std::byte* floats, std::size_t count) {
  auto* values = reinterpret_cast<float*>(floats);
  const auto factor = float(reduction.scale / reduction.divisor);
  return (bits == 8 ? decode_sum_as<8> : decode_sum_as<4>)(coded, factor, values, count);
}

}  // namespace
}  // namespace ringfuse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfuse {

HWY_EXPORT(encode_blocks);
HWY_EXPORT(decode_blocks);
HWY_EXPORT(decode_sum_of_blocks);

std::byte* Codec::encode(const std::byte* floats, std::byte* coded, std::size_t count,
                         Dither dither) const {
  const DefaultFloatMode mode;
  return HWY_DYNAMIC_DISPATCH(encode_blocks)(bits, floats, coded, count, dither);
}

const std::byte* Codec::decode(const std::byte* coded, std::byte* floats, std::size_t count) const {
  const DefaultFloatMode mode;
  return HWY_DYNAMIC_DISPATCH(decode_blocks)(bits, false, coded, floats, count);
}

const std::byte* Codec::decode_and_add(const std::byte* coded, std::byte* floats,
                                       std::size_t count) const {
  const DefaultFloatMode mode;
  return HWY_DYNAMIC_DISPATCH(decode_blocks)(bits, true, coded, floats, count);
}

Codec::Pair Codec::decode_sum(Pair coded, const Reduction& reduction, std::byte* floats,
                              std::size_t count) const {
  const DefaultFloatMode mode;
  return HWY_DYNAMIC_DISPATCH(decode_sum_of_blocks)(bits, coded, reduction, floats, count);
}

}  // namespace ringfuse
#endif

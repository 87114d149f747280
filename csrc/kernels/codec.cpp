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
// With 4 bits, byte i has value i in its low half, and value i + kHalf in its high half.
constexpr std::size_t kHalf = kBlock / 2;
using Floats = hn::CappedTag<float, 16>;
using Ints = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using Bytes = hn::Rebind<std::int8_t, Floats>;
using Block = std::array<float, kBlock>;

constexpr std::size_t kGroup = 16;  // Blocks.
constexpr int kFractionBits = 16;
constexpr std::int32_t kMagnitude = 0x7fff'ffff;
constexpr std::int32_t kInfinity = 0x7f80'0000;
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
HWY_INLINE void prefetch(const float* block) {
  for (std::size_t at = 0; at < kBlock; at += 16) __builtin_prefetch(block + at);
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
template <int kLimit>
HWY_INLINE std::uint16_t scale_for(std::int32_t magnitude) {
  constexpr auto kLargest =
      std::bit_cast<std::uint32_t>(std::numeric_limits<float>::max() / kLimit);
  const auto exact = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) / kLimit);
  return std::uint16_t(std::clamp((exact + 0xffff) >> 16, kSmallestScale, kLargest >> 16));
}

template <int kBits, int kLimit>
HWY_INLINE void encode_finite(const float* values, float inverse_scale, std::uint32_t random,
                              std::int8_t* codes) {
  const auto inverse = hn::Set(Floats(), inverse_scale);
  const auto code_at = [&](std::size_t at) HWY_ATTR {
    const auto steps = hn::Mul(hn::LoadU(Floats(), values + at), inverse);
    const auto fixed = hn::NearestInt(hn::Mul(steps, hn::Set(Floats(), 1 << kFractionBits)));
    const auto word = hn::Mul(hn::LoadU(Words(), &kMultipliers[at]), hn::Set(Words(), random));
    const auto fraction = hn::BitCast(Ints(), hn::ShiftRight<32 - kFractionBits>(word));
    const auto code = hn::ShiftRight<kFractionBits>(hn::Add(fixed, fraction));
    return hn::Min(hn::Max(code, hn::Set(Ints(), -kLimit)), hn::Set(Ints(), kLimit));
  };
  for (std::size_t at = 0; at < kBlock * kBits / 8; at += hn::Lanes(Floats())) {
    auto byte = code_at(at);
    if constexpr (kBits == 4) {
      byte = hn::Or(hn::And(byte, hn::Set(Ints(), 0xf)), hn::ShiftLeft<4>(code_at(at + kHalf)));
    }
    hn::StoreU(hn::DemoteTo(Bytes(), byte), Bytes(), codes + at);
  }
}

template <int kBits>
HWY_NOINLINE std::uint16_t encode_with_specials(const float* values, std::uint32_t random,
                                                std::int8_t* codes) {
  constexpr int kLargest = kLargestCode<kBits>;
  Block all{};
  Block finite{};
  std::memcpy(all.data(), values, sizeof all);
  std::ranges::replace_copy_if(
      all, finite.begin(), [](float value) { return !std::isfinite(value); }, 0.F);
  const std::uint16_t scale = scale_for<kLargest - 1>(largest_magnitude(finite.data()));
  encode_finite<kBits, kLargest - 1>(finite.data(), 1 / value_of(scale), random, codes);
  for (std::size_t i = 0; i < kBlock; ++i) {
    if (std::isfinite(all[i])) continue;
    const int code = std::isnan(all[i]) ? -kLargest - 1 : all[i] > 0 ? kLargest : -kLargest;
    const int bits = kBits == 8 ? code : i < kHalf ? code & 0xf : code * 16;
    std::int8_t& byte = codes[kBits == 8 ? i : i % kHalf];
    byte = std::int8_t(byte | bits);  // Its place holds the code of a zero.
  }
  return scale | kHasSpecials;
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
      scales[i] = scale_for<kLargestCode<kBits>>(magnitudes[i]);
      inverses[i] = 1 / value_of(scales[i]);
    }
    for (std::size_t i = 0; i < group.count; ++i) {
      prefetch(values + kGroup * kBlock);
      const auto drawn = std::uint32_t(Hash().add(dither.seed++).value());
      const std::uint32_t random = dither.antithetic ? -drawn : drawn;  // Each fraction f is 1 - f.
      auto* codes = reinterpret_cast<std::int8_t*>(coded + sizeof scales[i]);
      if (magnitudes[i] == 0) {
        scales[i] = 0;
      } else if (HWY_LIKELY(magnitudes[i] < kInfinity)) {
        encode_finite<kBits, kLargestCode<kBits>>(values, inverses[i], random, codes);
      } else {
        scales[i] = encode_with_specials<kBits>(values, random, codes);
      }
      std::memcpy(coded, &scales[i], sizeof scales[i]);
      values += kBlock;
      coded += bytes_of_block<kBits>(scales[i]);
    }
  }
  return coded;
}

template <int kBits, bool kAdds, bool kSpecials>
HWY_INLINE void decode_block(float scale, const std::int8_t* codes, float* values) {
  const auto put = [&](auto code, std::size_t at) HWY_ATTR {
    const auto steps = hn::ConvertTo(Floats(), code);
    auto value = hn::Mul(steps, hn::Set(Floats(), scale));  // Exact.
    if constexpr (kSpecials) {
      using Limits = std::numeric_limits<float>;
      const auto largest = hn::Set(Floats(), kLargestCode<kBits>);
      const auto infinity = hn::CopySign(hn::Set(Floats(), Limits::infinity()), steps);
      value = hn::IfThenElse(hn::Eq(hn::Abs(steps), largest), infinity, value);
      value = hn::IfThenElse(hn::Gt(hn::Abs(steps), largest),
                             hn::Set(Floats(), Limits::quiet_NaN()), value);
    }
    if constexpr (kAdds) value = hn::Add(hn::LoadU(Floats(), values + at), value);
    hn::StoreU(value, Floats(), values + at);
  };
  for (std::size_t at = 0; at < kBlock * kBits / 8; at += hn::Lanes(Floats())) {
    const auto byte = hn::PromoteTo(Ints(), hn::LoadU(Bytes(), codes + at));
    if constexpr (kBits == 8) {
      put(byte, at);
    } else {
      put(hn::ShiftRight<28>(hn::ShiftLeft<28>(byte)), at);
      put(hn::ShiftRight<4>(byte), at + kHalf);
    }
  }
}

template <int kBits, bool kAdds>
HWY_INLINE const std::byte* decode_next(const std::byte* coded, float* values) {
  std::uint16_t scale = 0;
  std::memcpy(&scale, coded, sizeof scale);
  const auto* codes = reinterpret_cast<const std::int8_t*>(coded + sizeof scale);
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
    prefetch(values + at + kGroup * kBlock);
    coded = decode_next<kBits, kAdds>(coded, values + at);
  }
  return coded;
}

template <int kBits>
Codec::Pair decode_sum_as(Codec::Pair coded, float factor, float* values, std::size_t count) {
  for (std::size_t at = 0; at < count; at += kBlock) {
    prefetch(values + at + kGroup * kBlock);
    HWY_ALIGN Block sum;  // NOLINT(*-member-init): written before it is read
    coded[0] = decode_next<kBits, false>(coded[0], sum.data());
    coded[1] = decode_next<kBits, true>(coded[1], sum.data());
    for (std::size_t i = 0; i < kBlock; i += hn::Lanes(Floats())) {
      const auto scaled = hn::Mul(hn::Load(Floats(), &sum[i]), hn::Set(Floats(), factor));
      hn::StoreU(scaled, Floats(), values + at + i);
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

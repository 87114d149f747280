// How each floating-point type is loaded into, and stored from, the vectors that accumulate it.
// Highway includes this file once per target, hence the toggling guard.
#if defined(RINGFUSE_KERNELS_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RINGFUSE_KERNELS_CODECS_INL_H
#undef RINGFUSE_KERNELS_CODECS_INL_H
#else
#define RINGFUSE_KERNELS_CODECS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace ringfuse::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
struct Native {
  using Stored = T;
  using Wide = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const T* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, T* to) {
    hn::StoreU(value, d, to);
  }
};

template <class D>
HWY_INLINE auto load_16_bits(D /*d*/, const std::uint16_t* from) {
  return hn::PromoteTo(hn::RebindToUnsigned<D>(), hn::LoadU(hn::Rebind<std::uint16_t, D>(), from));
}

template <class D, class Bits>
HWY_INLINE void store_16_bits(D /*d*/, Bits bits, std::uint16_t* to) {
  const hn::Rebind<std::uint16_t, D> narrow;
  hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(hn::RebindToSigned<D>(), bits)), narrow, to);
}

// Rounds to nearest even above the low `kBits` bits, which the caller drops.
template <int kBits, class DU>
HWY_INLINE hn::Vec<DU> round_above(DU du, hn::Vec<DU> bits) {
  const auto odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(du, 1));
  const auto under_half = hn::Set(du, (1U << (kBits - 1)) - 1);
  return hn::Add(hn::Add(bits, under_half), odd);
}

// Highway's own conversion to bfloat16 truncates in some releases.
struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    return hn::BitCast(d, hn::ShiftLeft<16>(load_16_bits(d, from)));
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, Stored* to) {
    const hn::RebindToUnsigned<D> du;
    const auto rounded = hn::ShiftRight<16>(round_above<16>(du, hn::BitCast(du, value)));
    const auto is_nan = hn::RebindMask(du, hn::IsNaN(value));
    store_16_bits(d, hn::IfThenElse(is_nan, hn::Set(du, 0x7fc0), rounded), to);
  }
};

// Two vectors' worth of elements, in an order that only these two functions need agree on.
template <class Codec>
struct InPairs {
  template <class D>
  static HWY_INLINE void load(D d, const typename Codec::Stored* from, hn::Vec<D>& a,
                              hn::Vec<D>& b) {
    a = Codec::load(d, from);
    b = Codec::load(d, from + hn::Lanes(d));
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> a, hn::Vec<D> b, typename Codec::Stored* to) {
    Codec::store(d, a, to);
    Codec::store(d, b, to + hn::Lanes(d));
  }
};

#if HWY_TARGET != HWY_SCALAR
// The even elements and the odd ones, since those need not move between lanes. A NaN that comes of
// arithmetic on them has a low half of zeros, so rounding leaves it a NaN.
template <>
struct InPairs<BFloat16> {
  template <class D>
  static HWY_INLINE void load(D d, const std::uint16_t* from, hn::Vec<D>& a, hn::Vec<D>& b) {
    const hn::RebindToUnsigned<D> du;
    const auto both = hn::BitCast(du, hn::LoadU(hn::Repartition<std::uint16_t, D>(), from));
    a = hn::BitCast(d, hn::ShiftLeft<16>(both));
    b = hn::BitCast(d, hn::And(both, hn::Set(du, 0xffff0000)));
  }
  template <class D>
  static HWY_INLINE void store(D /*d*/, hn::Vec<D> a, hn::Vec<D> b, std::uint16_t* to) {
    const hn::Repartition<std::uint16_t, D> narrow;
    const auto halves = [&](auto bits) HWY_ATTR { return hn::BitCast(narrow, bits); };
    const hn::RebindToUnsigned<D> du;
    const auto kept = hn::OddEven(halves(b), halves(hn::ShiftRight<16>(hn::BitCast(du, a))));
    const auto dropped = hn::OddEven(halves(hn::ShiftLeft<16>(hn::BitCast(du, b))), halves(a));
    // Both vectors round at once: up from a half, or from just above it where `kept` is even.
    const auto even = hn::AndNot(kept, hn::Set(narrow, 1));
    hn::StoreU(hn::Add(kept, hn::ShiftRight<15>(hn::SaturatedSub(dropped, even))), narrow, to);
  }
};
#endif

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const auto bits = hn::LoadU(hn::Rebind<Stored, D>(), from);
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
  }
  template <class D>
  static HWY_INLINE void store(D /*d*/, hn::Vec<D> value, Stored* to) {
    const hn::Rebind<Stored, D> narrow;
    const auto half = hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value);
    hn::StoreU(hn::BitCast(narrow, half), narrow, to);
  }
};

#else

// Without F16C, Highway's conversions truncate and know neither infinity nor NaN.
struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = load_16_bits(d, from);
    const auto sign = hn::ShiftLeft<16>(hn::And(bits, hn::Set(du, 0x8000)));
    const auto shifted = hn::ShiftLeft<13>(hn::And(bits, hn::Set(du, 0x7fff)));
    // The product moves the exponent's bias from 15 to 127, for subnormals too.
    const auto finite = hn::Mul(hn::BitCast(d, shifted), hn::Set(d, 0x1p112F));
    const auto special = hn::BitCast(d, hn::Or(shifted, hn::Set(du, 0x7f800000)));
    const auto magnitude = hn::IfThenElse(hn::Lt(finite, hn::Set(d, 0x1p16F)), finite, special);
    return hn::Or(magnitude, hn::BitCast(d, sign));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, Stored* to) {
    const hn::RebindToUnsigned<D> du;
    const auto magnitude = hn::Abs(value);
    const auto bits = hn::BitCast(du, magnitude);
    const auto below = [&](float limit) HWY_ATTR {
      return hn::RebindMask(du, hn::Lt(magnitude, hn::Set(d, limit)));
    };
    const auto rebiased = hn::Sub(bits, hn::Set(du, 112U << 23));
    const auto normal = hn::ShiftRight<13>(round_above<13>(du, rebiased));
    // Floats near a half are 2^-24 apart, as subnormal float16s are, so the sum does the rounding.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(du, hn::Add(magnitude, half)), hn::BitCast(du, half));
    const auto nan = hn::Or(hn::And(hn::ShiftRight<13>(bits), hn::Set(du, 0x3ff)),  //
                            hn::Set(du, 0x7e00));
    auto result = hn::IfThenElse(below(0x1p-14F), subnormal, normal);
    result = hn::IfThenElse(below(0x1p16F), result, hn::Set(du, 0x7c00));
    result = hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(value)), nan, result);
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(du, value)), hn::Set(du, 0x8000));
    store_16_bits(d, hn::Or(result, sign), to);
  }
};

#endif

}  // namespace ringfuse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// The floating-point reductions, compiled once for each instruction set.
#include <array>
#include <bit>
#include <type_traits>

#include "kernels/typed.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce_float.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfuse::HWY_NAMESPACE {
namespace {

template <ReduceOp kOp, class V>
HWY_INLINE V combine(V a, V b) {
  if constexpr (kOp == ReduceOp::kSum) {
    return hn::Add(a, b);
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return hn::Mul(a, b);
  } else {
    // The hardware's min and max treat NaN and -0 differently on each architecture.
    const auto better = kOp == ReduceOp::kMin ? hn::Lt(b, a) : hn::Gt(b, a);
    return hn::IfThenElse(hn::Or(better, hn::IsNaN(b)), b, a);
  }
}

enum class Finish { kNone, kMultiply, kDivideAndMultiply };

// `From` and `To` are spans of pointers, or arrays, whose pointers then stay in registers.
template <class Codec, ReduceOp kOp, class From = Sources, class To = Results>
class Reducer {
  using Stored = typename Codec::Stored;
  using Wide = typename Codec::Wide;
  // bfloat16 has float's range, so its sum needs room above it. A power of two loses no bits.
  static constexpr bool kNeedsHeadroom = std::is_same_v<Codec, BFloat16> && kOp == ReduceOp::kSum;

 public:
  Reducer(const Reduction& reduction, From sources, To results)
      : sources_(sources),
        results_(results),
        divisor_(Wide(reduction.divisor)),
        scale_(Wide(reduction.scale)) {
    const bool overflow_is_final = sources.size() <= 2 && divisor_ == 1 && scale_ == 1;
    if (kNeedsHeadroom && !overflow_is_final) {
      headroom_ = 1 / Wide(std::bit_ceil(sources.size()));
      divisor_ *= headroom_;
    }
    if (!std::has_single_bit(unsigned(reduction.divisor))) {
      finish_ = Finish::kDivideAndMultiply;  // A rounded reciprocal would not give 3x / 3 == x.
    } else if (divisor_ != 1 || scale_ != 1) {
      finish_ = Finish::kMultiply;
      scale_ /= divisor_;
    }
  }

  HWY_INLINE void run(std::size_t count) const {
    const hn::ScalableTag<Wide> d;
    const std::size_t lanes = hn::Lanes(d);
    std::size_t at = 0;
    for (; at + 4 * lanes <= count; at += 4 * lanes) four_vectors(d, at, lanes);
    for (; at + lanes <= count; at += lanes) one_vector(d, at);
    for (; at < count; ++at) one_vector(hn::CappedTag<Wide, 1>(), at);
  }

 private:
  template <class D>
  HWY_INLINE hn::Vec<D> shrink(D d, hn::Vec<D> value) const {
    if constexpr (kNeedsHeadroom) return hn::Mul(value, hn::Set(d, headroom_));
    return value;
  }

  // The product is exact, so it does not matter whether the instruction set fuses it.
  template <class D>
  HWY_INLINE hn::Vec<D> absorb(D d, hn::Vec<D> total, hn::Vec<D> value) const {
    if constexpr (kNeedsHeadroom) return hn::MulAdd(value, hn::Set(d, headroom_), total);
    return combine<kOp>(total, value);
  }

  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, const std::byte* source, std::size_t at) const {
    return Codec::load(d, reinterpret_cast<const Stored*>(source) + at);
  }

  template <class D>
  HWY_INLINE hn::Vec<D> finish(D d, hn::Vec<D> value) const {
    if (finish_ == Finish::kDivideAndMultiply) value = hn::Div(value, hn::Set(d, divisor_));
    return finish_ == Finish::kNone ? value : hn::Mul(value, hn::Set(d, scale_));
  }

  template <class D>
  HWY_INLINE void one_vector(D d, std::size_t at) const {
    auto total = shrink(d, load(d, sources_[0], at));
    for (std::size_t i = 1; i < sources_.size(); ++i) {
      const std::byte* source = sources_[i];
      total = absorb(d, total, load(d, source, at));
    }
    total = finish(d, total);
    for (std::byte* result : results_)
      Codec::store(d, total, reinterpret_cast<Stored*>(result) + at);
  }

  template <class D>
  HWY_INLINE void four_vectors(D d, std::size_t at, std::size_t lanes) const {
    hn::Vec<D> next0;
    hn::Vec<D> next1;
    hn::Vec<D> next2;
    hn::Vec<D> next3;
    const auto load_four = [&](const std::byte* source) HWY_ATTR {
      const Stored* from = reinterpret_cast<const Stored*>(source) + at;
      InPairs<Codec>::load(d, from, next0, next1);
      InPairs<Codec>::load(d, from + 2 * lanes, next2, next3);
    };
    load_four(sources_[0]);
    auto total0 = shrink(d, next0);
    auto total1 = shrink(d, next1);
    auto total2 = shrink(d, next2);
    auto total3 = shrink(d, next3);
    for (std::size_t i = 1; i < sources_.size(); ++i) {
      load_four(sources_[i]);
      total0 = absorb(d, total0, next0);
      total1 = absorb(d, total1, next1);
      total2 = absorb(d, total2, next2);
      total3 = absorb(d, total3, next3);
    }
    total0 = finish(d, total0);
    total1 = finish(d, total1);
    total2 = finish(d, total2);
    total3 = finish(d, total3);
    for (std::byte* result : results_) {
      Stored* to = reinterpret_cast<Stored*>(result) + at;
      InPairs<Codec>::store(d, total0, total1, to);
      InPairs<Codec>::store(d, total2, total3, to + 2 * lanes);
    }
  }

  From sources_;
  To results_;
  Wide divisor_;
  Wide scale_;
  Wide headroom_ = 1;
  Finish finish_ = Finish::kNone;
};

template <class Codec>
void reduce_as(const Reduction& reduction, Sources sources, Results results, std::size_t count) {
  if (reduction.op == ReduceOp::kSum && sources.size() == 2 && results.size() == 2) {
    using Pair =
        Reducer<Codec, ReduceOp::kSum, std::array<const std::byte*, 2>, std::array<std::byte*, 2>>;
    return Pair(reduction, {sources[0], sources[1]}, {results[0], results[1]}).run(count);
  }
  switch (reduction.op) {
    case ReduceOp::kMin:
      return Reducer<Codec, ReduceOp::kMin>(reduction, sources, results).run(count);
    case ReduceOp::kMax:
      return Reducer<Codec, ReduceOp::kMax>(reduction, sources, results).run(count);
    case ReduceOp::kProduct:
      return Reducer<Codec, ReduceOp::kProduct>(reduction, sources, results).run(count);
    default:
      return Reducer<Codec, ReduceOp::kSum>(reduction, sources, results).run(count);
  }
}

void reduce_floats(const Reduction& reduction, Sources sources, Results results,
                   std::size_t count) {
  switch (reduction.dtype) {
    case DType::kFloat16:
      return reduce_as<Float16>(reduction, sources, results, count);
    case DType::kBFloat16:
      return reduce_as<BFloat16>(reduction, sources, results, count);
    case DType::kFloat32:
    case DType::kComplex64:
      return reduce_as<Native<float>>(reduction, sources, results, count);
    default:
      return reduce_as<Native<double>>(reduction, sources, results, count);
  }
}

}  // namespace
}  // namespace ringfuse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfuse {

HWY_EXPORT(reduce_floats);

void dispatch_floats(const Reduction& reduction, Sources sources, Results results,
                     std::size_t count) {
  HWY_DYNAMIC_DISPATCH(reduce_floats)(reduction, sources, results, count);
}

}  // namespace ringfuse
#endif

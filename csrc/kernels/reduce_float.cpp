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
    if constexpr (kNeedsHeadroom) {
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
  HWY_INLINE hn::Vec<D> load(D d, const std::byte* source, std::size_t at) const {
    const auto value = Codec::load(d, reinterpret_cast<const Stored*>(source) + at);
    if constexpr (kNeedsHeadroom) return hn::Mul(value, hn::Set(d, headroom_));
    return value;
  }

  template <class D>
  HWY_INLINE hn::Vec<D> finish(D d, hn::Vec<D> value) const {
    if (finish_ == Finish::kDivideAndMultiply) value = hn::Div(value, hn::Set(d, divisor_));
    return finish_ == Finish::kNone ? value : hn::Mul(value, hn::Set(d, scale_));
  }

  template <class D>
  HWY_INLINE void one_vector(D d, std::size_t at) const {
    auto total = load(d, sources_[0], at);
    for (std::size_t i = 1; i < sources_.size(); ++i) {
      const std::byte* source = sources_[i];
      total = combine<kOp>(total, load(d, source, at));
    }
    total = finish(d, total);
    for (std::byte* result : results_)
      Codec::store(d, total, reinterpret_cast<Stored*>(result) + at);
  }

  template <class D>
  HWY_INLINE void four_vectors(D d, std::size_t at, std::size_t lanes) const {
    auto total0 = load(d, sources_[0], at);
    auto total1 = load(d, sources_[0], at + lanes);
    auto total2 = load(d, sources_[0], at + 2 * lanes);
    auto total3 = load(d, sources_[0], at + 3 * lanes);
    for (std::size_t i = 1; i < sources_.size(); ++i) {
      const std::byte* source = sources_[i];
      total0 = combine<kOp>(total0, load(d, source, at));
      total1 = combine<kOp>(total1, load(d, source, at + lanes));
      total2 = combine<kOp>(total2, load(d, source, at + 2 * lanes));
      total3 = combine<kOp>(total3, load(d, source, at + 3 * lanes));
    }
    total0 = finish(d, total0);
    total1 = finish(d, total1);
    total2 = finish(d, total2);
    total3 = finish(d, total3);
    for (std::byte* result : results_) {
      Stored* to = reinterpret_cast<Stored*>(result) + at;
      Codec::store(d, total0, to);
      Codec::store(d, total1, to + lanes);
      Codec::store(d, total2, to + 2 * lanes);
      Codec::store(d, total3, to + 3 * lanes);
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

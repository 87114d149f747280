// The kernels' logic on the CPU, against the oracle. ASan and UBSan check each access's bounds and
// alignment.
#include <gmock/gmock.h>

#include <cmath>

#include "cuda/format.h"
#include "cuda/sequence.h"
#include "gpu/support.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using cuda::Format;

template <class Small>
void check_every_value_and_tie(DType dtype) {
  for (std::uint32_t bits = 0; bits <= 0xffff; ++bits) {
    Small small{};
    small.bits = std::uint16_t(bits);
    const Scalar value = load(dtype, &small, 0);
    ASSERT_TRUE(std::isnan(value) ? std::isnan(float(small)) : value == float(small)) << bits;
    const auto next_bits = std::uint16_t(bits + 1);
    const auto tie = double((value + load(dtype, &next_bits, 0)) / 2);
    for (const double near : {double(value), tie, std::nextafter(tie, 0),
                              std::nextafter(tie, 2 * tie), 2 * double(value)}) {
      std::uint16_t wanted = 0;
      store(dtype, &wanted, 0, near);
      ASSERT_EQ(Small(near).bits, wanted) << near;
    }
  }
}

TEST(GpuKernels, HalvesRoundToNearestEven) {
  check_every_value_and_tie<cuda::Float16>(DType::kFloat16);
  check_every_value_and_tie<cuda::BFloat16>(DType::kBFloat16);
}

// `count` scalars, `step` apart, that start `offset` scalars into exactly as much memory as they
// need.
TensorView spaced(DType dtype, std::int64_t count, std::int64_t offset, std::int64_t step) {
  const auto size = std::int64_t(size_of(dtype));
  TensorView tensor =
      TensorView::allocate(dtype, {offset + std::max<std::int64_t>(count * step - step + 1, 0)});
  std::fill_n(static_cast<char*>(tensor.data), tensor.bytes(), 0);
  tensor.data = static_cast<char*>(tensor.data) + offset * size;
  tensor.shape = {count};
  tensor.strides = {step * size};
  return tensor;
}

Scalar value_at(std::size_t tensor, std::size_t index) { return Scalar((tensor * 7 + index) % 61); }

void check_round_trip(DType dtype, DType wire, double prescale,
                      const std::vector<std::int64_t>& counts, std::size_t piece) {
  const Format format = Format::for_reducing(
      dtype, wire, {.op = ReduceOp::kSum, .prescale = prescale, .postscale = 1 / prescale}, 1);
  std::deque<TensorView> inputs;
  std::deque<TensorView> outputs;
  cuda::Sequence from;
  cuda::Sequence to;
  const auto step_of = [](const TensorView& tensor) {
    return std::size_t(tensor.strides[0]) / size_of(tensor.dtype);
  };
  for (std::int64_t t = 0; t < std::ssize(counts); ++t) {
    const TensorView& input =
        inputs.emplace_back(spaced(dtype, counts[t], t % 3, t % 7 == 6 ? 2 : 1));
    for (std::size_t i = 0; i < input.count(); ++i)
      store(dtype, input.data, i * step_of(input), value_at(t, i));
    from.append(input, {0, input.count()});
    to.append(outputs.emplace_back(spaced(dtype, counts[t], t % 2 * 5, t % 5 == 4 ? 3 : 1)),
              {0, input.count()});
  }
  const auto gpus = std::make_shared<GpuDouble>();
  const std::shared_ptr<cuda::Api> api = gpus->api_for(0);
  const cuda::OnGpu on_gpu(*api, 0);
  for (const Range part : from.all().slices(piece)) {
    const TensorView buffer = TensorView::allocate(format.pack.wire, {std::int64_t(part.count)});
    from.copy(*api, nullptr, format.pack, part, static_cast<std::byte*>(buffer.data));
    for (const auto& [tensor, scalars, position] : from.runs()) {
      for (std::size_t at = std::max(position, part.begin);
           at < std::min(position + scalars.count, part.end()); ++at) {
        ASSERT_EQ(load(buffer.dtype, buffer.data, at - part.begin),
                  prescale * load(dtype, tensor->data, (at - position) * step_of(*tensor)));
      }
    }
    to.copy(*api, nullptr, format.unpack, part, static_cast<std::byte*>(buffer.data));
  }
  for (std::size_t t = 0; t < outputs.size(); ++t) {
    const std::size_t step = step_of(outputs[t]);
    for (std::size_t i = 0; i + step <= outputs[t].count() * step; ++i) {
      ASSERT_EQ(load(dtype, outputs[t].data, i), i % step == 0 ? value_at(t, i / step) : 0)
          << t << ' ' << i;
    }
  }
}

TEST(GpuKernels, PackAndUnpackEverySizeAndAlignmentInEveryFormat) {
  for (const DType dtype : reducible_dtypes()) {
    if (is_complex(dtype)) continue;
    const auto block = std::int64_t(cuda::dense_scalars_per_block(size_of(dtype)));
    const std::vector<std::int64_t> counts{
        2 * block + 3, block + 1, block - 1, 0, 1025, 15, 1023, 16, 17, 1, 33, 2, block};
    for (const DType wire : std::set{dtype, DType::kFloat16, DType::kBFloat16}) {
      if (wire != dtype && (!is_real_float(dtype) || is_half(dtype))) continue;
      SCOPED_TRACE(cat(ringfuse::name_of(dtype), " as ", ringfuse::name_of(wire)));
      check_round_trip(dtype, wire, 1, counts, 1 << 20);
      check_round_trip(dtype, wire, 2, counts, is_integer(dtype) ? 1 << 20 : block + 16);
    }
  }
}

TEST(GpuKernels, TakeMoreTensorsThanOneLaunchHolds) {
  std::vector<std::int64_t> counts;
  for (int t = 0; t < 450; ++t) counts.push_back(t % 19);
  check_round_trip(DType::kFloat32, DType::kFloat32, 2, counts, 1 << 20);
}

TEST(GpuKernels, IndexPast32Bits) {
  const cuda::GeneralEntry entry{
      .axes = 3, .extents = {3, 1UL << 33, 5}, .strides = {-4, 16, 1L << 40}};
  EXPECT_EQ(entry.offset_of((4 * (1UL << 33) + (1UL << 32) + 1) * 3 + 2),
            -8 + 16 * ((1L << 32) + 1) + (4L << 40));
  EXPECT_EQ(entry.offset_of(7), -4 + 32);
}

}  // namespace
}  // namespace ringfuse::test

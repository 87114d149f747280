#include <gmock/gmock.h>

#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

constexpr std::int64_t kWidth = 3;

// Whole numbers up to 7, and an excess that float32 keeps and both 16-bit types round away. So a
// result shows whether it was compressed, and does not depend on the order of its sum.
Scalars wide_inputs_on(int rank, std::int64_t rows, Scalar excess = 0x1p-13L) {
  return generate(rows * kWidth,
                  [&](std::size_t i) { return Scalar(1 + (i % 61 + 3 * rank) % 7) + excess; });
}

Scalars result_of(ReduceOp op, int ranks, std::int64_t rows, DType wire) {
  std::vector<Scalars> inputs;
  for (int rank = 0; rank < ranks; ++rank) inputs.push_back(wide_inputs_on(rank, rows, 0));
  Scalars result = reduced(op, inputs);
  for (Scalar& value : result) value = rounded(wire, value);
  return result;
}

// A GPU divides an average after it has widened the sum again, and so keeps more of it.
Scalars values_as(DType wire, ReduceOp op, const Table& table) {
  Scalars values = table.values();
  if (device_under_test() == kHost || op != ReduceOp::kAverage) return values;
  for (Scalar& value : values) value = rounded(wire, value);
  return values;
}

DType wire_of(Compression compression) {
  return compression == Compression::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

class Compressed : public testing::TestWithParam<Job> {};

TEST_P(Compressed, AllreduceRoundsToTheWiresType) {
  GetParam().run([](Communicator& communicator) {
    for (const Compression compression : {Compression::kFloat16, Compression::kBFloat16}) {
      for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
        for (const auto& [rows, op, layout] :
             {std::tuple(5, ReduceOp::kAverage, Layout::kRowMajor),
              std::tuple(5, ReduceOp::kMax, Layout::kColumnMajor),
              std::tuple(1001, ReduceOp::kSum, Layout::kColumnMajor)}) {
          Table table(dtype, rows, kWidth, wide_inputs_on(communicator.rank(), rows), layout);
          communicator.allreduce(table.view(), table.view(),
                                 {.op = op, .compression = compression});
          const DType wire = wire_of(compression);
          EXPECT_EQ(values_as(wire, op, table), result_of(op, communicator.size(), rows, wire));
        }
      }
    }
  });
}

TEST_P(Compressed, ReducescatterDoesToo) {
  GetParam().run([](Communicator& communicator) {
    constexpr std::int64_t kRows = 4;
    Table input(DType::kFloat32, kRows * communicator.size(), kWidth,
                wide_inputs_on(communicator.rank(), kRows * communicator.size()));
    Table output(DType::kFloat32, kRows, kWidth);
    communicator.reducescatter(input.view(), output.view(),
                               {.compression = Compression::kBFloat16});
    const Scalars whole = result_of(ReduceOp::kAverage, communicator.size(),
                                    kRows * communicator.size(), DType::kBFloat16);
    const auto first = whole.begin() + communicator.rank() * kRows * kWidth;
    EXPECT_EQ(values_as(DType::kBFloat16, ReduceOp::kAverage, output),
              Scalars(first, first + kRows * kWidth));
  });
}

TEST_P(Compressed, APrescaleComesBeforeTheNarrowingAndAnAverageNeverOverflows) {
  GetParam().run([](Communicator& communicator) {
    std::vector<float> values{120'000};
    communicator.allreduce(view(values), view(values),
                           {.prescale = 0.5, .compression = Compression::kFloat16});
    EXPECT_NEAR(values[0], 60'000, 32);  // One step of float16, for a rounding within each host.
  });
}

TEST_P(Compressed, OtherTensorsKeepTheirBits) {
  GetParam().run([](Communicator& communicator) {
    std::vector<float> narrowed{1 + 0x1p-13F};
    std::vector<float> plain = narrowed;
    std::vector<int> integers{100'001};
    const Handle beside =
        communicator.allreduce_async(view(plain), view(plain), {.op = ReduceOp::kMin});
    communicator.grouped_allreduce({view(narrowed), view(integers)},
                                   {view(narrowed), view(integers)},
                                   {.op = ReduceOp::kMin, .compression = Compression::kFloat16});
    beside.wait();
    EXPECT_EQ(narrowed[0], 1);
    EXPECT_EQ(plain[0], 1 + 0x1p-13F);
    EXPECT_EQ(integers[0], 100'001);
  });
}

std::vector<Job> jobs() {
  std::vector<Job> all = every_route();
  all.push_back(one_host(1));
  all.push_back(one_host(2));
  return all;
}

INSTANTIATE_TEST_SUITE_P(, Compressed, testing::ValuesIn(jobs()),
                         testing::PrintToStringParamName());

TEST(Compression, MustBeTheSameOnAllRanks) {
  one_host(2).run([](Communicator& communicator) {
    std::vector<float> values{1};
    const auto compression = communicator.rank() == 0 ? Compression::kNone : Compression::kFloat16;
    EXPECT_THAT(message_of<MismatchError>([&] {
                  communicator.allreduce(view(values), view(values), {.compression = compression});
                }),
                testing::HasSubstr("Mismatched compression"));
  });
}

}  // namespace
}  // namespace ringfuse::test

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>

#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using testing::HasSubstr;

const ReduceOptions kAdasum{.op = ReduceOp::kAdasum};

// GPUs first average within each host.
std::vector<Scalars> by_host(const std::string& hosts, const std::vector<Scalars>& vectors) {
  if (device_under_test() == kHost) return vectors;
  std::vector<Scalars> averages;
  for (std::size_t first = 0; first < hosts.size(); ++first) {
    if (hosts.find(hosts[first]) != first) continue;
    std::vector<Scalars> local;
    for (std::size_t rank = first; rank < hosts.size(); ++rank) {
      if (hosts[rank] == hosts[first]) local.push_back(vectors[rank]);
    }
    averages.push_back(reduced(ReduceOp::kAverage, local));
  }
  return averages;
}

// The definition, on whole vectors.
Scalars adasum_of_all(std::vector<Scalars> vectors) {
  const auto dot = [](const Scalars& a, const Scalars& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), Scalar(0));
  };
  for (std::size_t left = vectors.size(); left > 1; left /= 2) {
    for (std::size_t pair = 0; pair < left / 2; ++pair) {
      const Scalars& a = vectors[2 * pair];
      const Scalars& b = vectors[2 * pair + 1];
      const Scalar of_a = dot(a, a) == 0 ? 1 : 1 - dot(a, b) / (2 * dot(a, a));
      const Scalar of_b = dot(b, b) == 0 ? 1 : 1 - dot(a, b) / (2 * dot(b, b));
      vectors[pair] = generate(a.size(), [&](std::size_t i) { return of_a * a[i] + of_b * b[i]; });
    }
  }
  return vectors[0];
}

// Exact in every float type, as are the sums of eight, which NCCL adds in any order. They lean one
// way, so that their dot products matter.
std::vector<Scalars> random_vectors(int ranks, std::size_t count) {
  std::mt19937 random(count);
  std::vector<Scalars> vectors;
  for (int rank = 0; rank < ranks; ++rank) {
    vectors.push_back(generate(count, [&](auto) { return (Scalar(random() % 32) - 8) / 8; }));
  }
  return vectors;
}

// To within one rounding to `dtype`, and the error of sums in float64, or in float32 on a GPU.
void expect_close(const Scalars& got, const Scalars& wanted, DType dtype) {
  ASSERT_EQ(got.size(), wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    const Scalar slack = device_under_test() == kHost || dtype == DType::kFloat64 ? 1e-11L : 4e-6L;
    ASSERT_GE(got[i], rounded(dtype, wanted[i] - slack)) << ringfuse::name_of(dtype) << ' ' << i;
    ASSERT_LE(got[i], rounded(dtype, wanted[i] + slack)) << ringfuse::name_of(dtype) << ' ' << i;
  }
}

class Adasum : public testing::TestWithParam<Job> {
 protected:
  static int ranks() { return int(GetParam().hosts.size()); }
  static Scalars adasum_of(const std::vector<Scalars>& vectors) {
    return adasum_of_all(by_host(GetParam().hosts, vectors));
  }
};

TEST_P(Adasum, EachTensorOfABatchHasItsOwnDotProducts) {
  GetParam().run([](Communicator& communicator) {
    for (const DType dtype :
         {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
      std::deque<Table> tables;
      std::vector<TensorView> views;
      std::vector<Scalars> wanted;
      for (const std::int64_t rows : {1, 0, 3, 101, 2}) {
        const std::vector<Scalars> vectors = random_vectors(ranks(), 2 * rows);
        tables.emplace_back(dtype, rows, 2, vectors[communicator.rank()],
                            rows == 3 ? Layout::kColumnMajor : Layout::kRowMajor);
        views.push_back(tables.back().view());
        wanted.push_back(adasum_of(vectors));
      }
      communicator.grouped_allreduce(views, views, kAdasum);
      for (std::size_t i = 0; i < tables.size(); ++i) {
        expect_close(tables[i].values(), wanted[i], dtype);
      }
    }
  });
}

TEST_P(Adasum, TakesTensorsShorterThanTheRanksAndLongerThanAMessage) {
  for (const std::int64_t count : {0, 1, 3, 9'001 * std::min(ranks(), 2)}) {
    const std::vector<Scalars> vectors = random_vectors(ranks(), count);
    const Scalars wanted = adasum_of(vectors);
    std::vector<Scalars> results(ranks());
    GetParam().run([&](Communicator& communicator) {
      Table input(DType::kFloat64, count, 1, vectors[communicator.rank()]);
      Table output(DType::kFloat64, count, 1);
      communicator.allreduce(input.view(), output.view(), kAdasum);
      results[communicator.rank()] = output.values();
    });
    expect_close(results[0], wanted, DType::kFloat64);
    EXPECT_THAT(results, testing::Each(results[0]));
  }
}

TEST_P(Adasum, AddsOrthogonalVectorsAndKeepsEqualOnes) {
  GetParam().run([](Communicator& communicator) {
    std::vector<float> orthogonal(ranks());
    orthogonal[communicator.rank()] = 3;
    std::vector<float> equal{1, -2, 5};
    std::vector<float> zeros(4);
    const std::vector views{view(orthogonal), view(equal), view(zeros)};
    communicator.grouped_allreduce(views, views, kAdasum);
    const std::string& hosts = GetParam().hosts;
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      const auto averaged =
          device_under_test() == kHost ? 1 : std::count(hosts.begin(), hosts.end(), hosts[rank]);
      EXPECT_FLOAT_EQ(orthogonal[rank], 3.F / float(averaged));
    }
    EXPECT_THAT(equal, testing::ElementsAre(1, -2, 5));
    EXPECT_THAT(zeros, testing::Each(0));
  });
}

TEST_P(Adasum, ScalesAndCompresses) {
  const std::vector<Scalars> vectors = random_vectors(ranks(), 37);
  const Scalars whole = adasum_of(vectors);
  GetParam().run([&](Communicator& communicator) {
    Table table(DType::kFloat32, 37, 1, vectors[communicator.rank()]);
    communicator.allreduce(table.view(), table.view(),
                           {.op = ReduceOp::kAdasum,
                            .prescale = 4,
                            .postscale = 0.125,
                            .compression = Compression::kFloat16});
    // A GPU's Adasum does not compress.
    expect_close(table.values(), generate(37, [&](std::size_t i) { return whole[i] / 2; }),
                 device_under_test() == kHost ? DType::kFloat16 : DType::kFloat32);
  });
}

TEST_P(Adasum, TakesZerosFromARankThatHasJoined) {
  if (ranks() == 1) return;
  std::vector<Scalars> vectors = random_vectors(ranks(), 37);
  vectors[0].assign(37, 0);
  GetParam().run([&](Communicator& communicator) {
    if (communicator.rank() > 0) {
      Table table(DType::kFloat32, 37, 1, vectors[communicator.rank()]);
      communicator.allreduce(table.view(), table.view(), kAdasum);
      expect_close(table.values(), adasum_of(vectors), DType::kFloat32);
    }
    communicator.join();
  });
}

INSTANTIATE_TEST_SUITE_P(, Adasum,
                         testing::Values(one_host(1), one_host(2), one_host(4), one_host(8),
                                         host_each(2), host_each(8), Job{"abbb"}, Job{"abababab"},
                                         forced_ring(4)),
                         testing::PrintToStringParamName());

// Two whole chunks and a bit, with a tensor across each border.
TEST(AdasumInChunks, KeepsEachTensorsDotProductsAlsoWithAJoinedRank) {
  const std::array<std::vector<Scalars>, 2> inputs{random_vectors(4, 300'001),
                                                   random_vectors(4, 224'290)};
  std::array<Scalars, 2> wanted;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    std::vector<Scalars> vectors = inputs[i];
    std::ranges::fill(vectors[1], 0);
    wanted[i] = adasum_of_all(vectors);
  }
  one_host(4).run([&](Communicator& communicator) {
    if (const int rank = communicator.rank(); rank != 1) {
      std::array<std::vector<double>, 2> values;
      std::vector<TensorView> views;
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        values[i].assign(inputs[i][rank].begin(), inputs[i][rank].end());
        views.push_back(TensorView::of(values[i].data(), values[i].size()));
      }
      communicator.grouped_allreduce(views, views, kAdasum);
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const auto near = [](double got, Scalar right) { return std::abs(got - right) < 1e-10L; };
        EXPECT_TRUE(std::ranges::equal(values[i], wanted[i], near)) << i;
      }
    }
    communicator.join();
  });
}

TEST(AdasumRefuses, OtherNumbersOfRanks) {
  host_each(3).run([](Communicator& communicator) {
    std::vector<float> values{1};
    EXPECT_THAT(message_of<UnsupportedError>(
                    [&] { communicator.allreduce(view(values), view(values), kAdasum); }),
                HasSubstr("a power of two"));
    EXPECT_EQ(sum_of(communicator, 1), 3);
  });
}

TEST(AdasumRefuses, IntegersAndReducescatter) {
  one_host(2).run([](Communicator& communicator) {
    std::vector<int> integers{1};
    EXPECT_THROW(communicator.allreduce(view(integers), view(integers), kAdasum),
                 std::invalid_argument);
    std::vector<float> input(2);
    std::vector<float> output(1);
    EXPECT_THROW(communicator.reducescatter(view(input), view(output), kAdasum), UnsupportedError);
  });
}

}  // namespace
}  // namespace ringfuse::test

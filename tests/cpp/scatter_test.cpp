// The collectives that give each rank different rows, or take different rows from each.
#include <gmock/gmock.h>

#include <deque>
#include <numeric>

#include "core/text.h"
#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using testing::HasSubstr;
using Counts = std::vector<std::int64_t>;

constexpr std::int64_t kRowLength = 3;

// From 1 to 3, so that results are exact in every dtype. The period is a prime, so that a
// misplaced slice shows.
Scalars small_values(int rank, std::int64_t rows) {
  return generate(rows * kRowLength, [&](std::size_t i) {
    return Scalar(1 + ((i % 61 + 1) * (rank + 2) * 2654435761U >> 13) % 3);
  });
}

// Each value says where it came from.
Scalars marked_values(int rank, std::int64_t first_row, std::int64_t rows) {
  return generate(rows * kRowLength,
                  [&](std::size_t i) { return Scalar((first_row * kRowLength + i) * 8 + rank); });
}

// How many of `rows` the ranks before `rank` get, if they are handed out in turn.
std::int64_t rows_before(int rank, int ranks, std::int64_t rows) {
  std::int64_t count = 0;
  for (std::int64_t row = 0; row < rows; ++row) count += row % ranks < rank ? 1 : 0;
  return count;
}

// One tensor of a reducescatter on one rank.
struct Scatter {
  Scatter(const Communicator& communicator, DType dtype, std::int64_t rows, ReduceOp op,
          Layout layout = Layout::kRowMajor, double factor = 1)
      : input(dtype, rows, kRowLength, small_values(communicator.rank(), rows), layout),
        output(dtype, communicator.share_of(rows), kRowLength, {}, layout) {
    const int ranks = communicator.size();
    std::vector<Scalars> inputs;
    for (int rank = 0; rank < ranks; ++rank) inputs.push_back(small_values(rank, rows));
    const Scalars whole = reduced(op, inputs);
    const std::int64_t end = rows_before(communicator.rank() + 1, ranks, rows) * kRowLength;
    for (auto i = rows_before(communicator.rank(), ranks, rows) * kRowLength; i < end; ++i) {
      wanted.push_back(rounded(dtype, whole[i] * factor));
    }
  }

  Table input;
  Table output;
  Scalars wanted;
};

// `split(from, to)` rows go from one rank to the other, and `unsent` more stay behind.
void check_alltoall(Communicator& communicator, const std::function<std::int64_t(int, int)>& split,
                    std::int64_t unsent = 0, Layout layout = Layout::kRowMajor) {
  const int me = communicator.rank();
  Counts sent;
  Counts received;
  Scalars wanted;
  for (int peer = 0; peer < communicator.size(); ++peer) {
    sent.push_back(split(me, peer));
    received.push_back(split(peer, me));
    std::int64_t first_row = 0;
    for (int earlier = 0; earlier < me; ++earlier) first_row += split(peer, earlier);
    const Scalars block = marked_values(peer, first_row, split(peer, me));
    wanted.insert(wanted.end(), block.begin(), block.end());
  }
  const std::int64_t rows = std::reduce(sent.begin(), sent.end(), unsent);
  Table input(DType::kInt64, rows, kRowLength, marked_values(me, 0, rows), layout);
  const Handle handle = communicator.alltoall_async(input.view(), sent);
  EXPECT_EQ(values_of(handle.result()), wanted);
  EXPECT_EQ(handle.result().shape, (Counts{std::int64_t(wanted.size()) / kRowLength, kRowLength}));
  EXPECT_EQ(handle.rows_by_rank(), received);

  Table output(DType::kInt64, std::reduce(received.begin(), received.end()), kRowLength);
  communicator.alltoall(input.view(), sent, {output.view(), received});
  EXPECT_EQ(output.values(), wanted);
}

class Scattering : public testing::TestWithParam<Job> {};

TEST_P(Scattering, ReducescatterTakesEveryOpDtypeAndNumberOfRows) {
  GetParam().run([](Communicator& communicator) {
    for (const ReduceOp op :
         {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      std::deque<Scatter> scatters;
      std::vector<Handle> handles;
      for (const DType dtype : reducible_dtypes()) {
        if (real_part_of(dtype) != dtype) continue;
        for (const std::int64_t rows : {0, 1, communicator.size(), 23}) {
          Scatter& scatter = scatters.emplace_back(communicator, dtype, rows, op);
          handles.push_back(communicator.reducescatter_async(scatter.input.view(),
                                                             scatter.output.view(), {.op = op}));
        }
      }
      for (std::size_t i = 0; i < handles.size(); ++i) {
        handles[i].wait();
        Table& output = scatters[i].output;
        EXPECT_TRUE(agree(op, output.view().dtype, output.values(), scatters[i].wanted));
      }
    }
  });
}

TEST_P(Scattering, GroupedReducescatterScalesTensorsOfAnyLayout) {
  GetParam().run([](Communicator& communicator) {
    const ReduceOptions options{.op = ReduceOp::kSum, .prescale = 4, .postscale = 0.125};
    Scatter dense(communicator, DType::kFloat32, 7, options.op, Layout::kRowMajor, 0.5);
    Scatter strided(communicator, DType::kFloat32, 11, options.op, Layout::kColumnMajor, 0.5);
    Scatter narrow(communicator, DType::kFloat16, 2, options.op, Layout::kRowMajor, 0.5);
    communicator
        .grouped_reducescatter_async(
            {dense.input.view(), strided.input.view(), narrow.input.view()},
            {dense.output.view(), strided.output.view(), narrow.output.view()}, options)
        .wait();
    for (const Scatter* scatter : {&dense, &strided, &narrow}) {
      EXPECT_EQ(scatter->output.values(), scatter->wanted);
    }
    EXPECT_EQ(dense.input.values(), small_values(communicator.rank(), 7));
  });
}

TEST_P(Scattering, AlltoallFollowsItsSplits) {
  GetParam().run([](Communicator& communicator) {
    const auto uneven = [](int from, int to) { return (2 * from + to + 1) % 4; };
    check_alltoall(communicator, uneven);
    check_alltoall(communicator, uneven, 2, Layout::kColumnMajor);
    check_alltoall(communicator, [](int /*from*/, int to) { return to == 0 ? 5 : 0; });
    check_alltoall(communicator, [](int /*from*/, int /*to*/) { return 0; });
  });
}

TEST_P(Scattering, AlltoallWithoutSplitsGivesEqualShares) {
  GetParam().run([](Communicator& communicator) {
    std::vector<int> values(communicator.size());
    std::iota(values.begin(), values.end(), 10 * communicator.rank());
    EXPECT_EQ(values_of(communicator.alltoall_async(view(values)).result()),
              generate(values.size(), [&](std::size_t i) { return 10 * i + communicator.rank(); }));
  });
}

TEST_P(Scattering, GroupedAllgatherHasRowCountsForEachTensor) {
  constexpr std::array kDtypes{DType::kInt32, DType::kFloat64, DType::kInt32, DType::kInt16};
  const auto rows_of = [](std::size_t tensor, int rank) {
    return std::int64_t(tensor == 3 ? 0 : (rank + tensor) % 3);
  };
  GetParam().run([&](Communicator& communicator) {
    std::deque<Table> tables;
    std::vector<TensorView> inputs;
    for (std::size_t tensor = 0; tensor < kDtypes.size(); ++tensor) {
      const std::int64_t rows = rows_of(tensor, communicator.rank());
      tables.emplace_back(kDtypes[tensor], rows, kRowLength,
                          marked_values(communicator.rank(), std::int64_t(tensor), rows),
                          tensor == 2 ? Layout::kColumnMajor : Layout::kRowMajor);
      inputs.push_back(tables.back().view());
    }
    const Handle handle = communicator.grouped_allgather_async(inputs);
    for (std::size_t tensor = 0; tensor < kDtypes.size(); ++tensor) {
      Counts rows;
      Scalars wanted;
      for (int rank = 0; rank < communicator.size(); ++rank) {
        rows.push_back(rows_of(tensor, rank));
        const Scalars block = marked_values(rank, std::int64_t(tensor), rows.back());
        wanted.insert(wanted.end(), block.begin(), block.end());
      }
      EXPECT_EQ(handle.result(tensor).dtype, kDtypes[tensor]);
      EXPECT_EQ(values_of(handle.result(tensor)), wanted);
      EXPECT_EQ(handle.rows_by_rank(tensor), rows);
    }
  });
}

TEST_P(Scattering, AllgatherFillsTheCallersOutputFromAnywhereOrFromItsOwnPart) {
  GetParam().run([](Communicator& communicator) {
    const int me = communicator.rank();
    for (const std::int64_t rows : {0, 2, 3001}) {
      Scalars wanted;
      for (int rank = 0; rank < communicator.size(); ++rank) {
        std::ranges::copy(marked_values(rank, 0, rows), std::back_inserter(wanted));
      }
      for (const Layout layout : {Layout::kRowMajor, Layout::kColumnMajor}) {
        Table input(DType::kInt64, rows, kRowLength, marked_values(me, 0, rows),
                    me == 0 ? layout : Layout::kRowMajor);
        Table output(DType::kInt64, rows * communicator.size(), kRowLength);
        communicator.allgather_into_async(input.view(), output.view()).wait();
        EXPECT_EQ(output.values(), wanted);
      }
      Scalars own_part = wanted;
      for (Scalar& value : own_part) value *= std::int64_t(value) % 8 == me ? 1 : 0;
      Table whole(DType::kInt64, rows * communicator.size(), kRowLength, own_part);
      TensorView part = whole.view();
      part.shape[0] = rows;
      part.data = static_cast<std::byte*>(part.data) + me * part.bytes();
      communicator.allgather_into_async(part, whole.view()).wait();
      EXPECT_EQ(whole.values(), wanted);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Scattering,
                         testing::Values(one_host(1), one_host(2), one_host(5), host_each(3),
                                         Job{"ababb"}, forced_ring(2)),
                         testing::PrintToStringParamName());

TEST(LongBlocks, StreamThroughInPieces) {
  for (const Job& job : {one_host(3), Job{"aba"}}) {
    job.run([](Communicator& communicator) {
      Scatter scatter(communicator, DType::kFloat64, 70'001, ReduceOp::kSum);
      communicator.reducescatter(scatter.input.view(), scatter.output.view(),
                                 {.op = ReduceOp::kSum});
      EXPECT_EQ(scatter.output.values(), scatter.wanted);
      // One block outlasts the others, and two ranks have no part in it.
      check_alltoall(communicator,
                     [](int from, int to) { return from == 2 && to == 1 ? 25'001 : 3'001 * to; });
    });
  }
}

TEST(Splits, ThatDoNotFitOneRanksOutputFailOnlyThereAndLeaveItAlone) {
  one_host(2).run([](Communicator& communicator) {
    const int me = communicator.rank();
    std::vector input{10 * me, 10 * me + 1};
    std::vector output{-1, -1};
    const Handle handle = communicator.alltoall_async(
        view(input), Counts{1, 1}, {},
        Destination{view(output), me == 0 ? Counts{1, 1} : Counts{2, 0}});
    EXPECT_THAT(message_of<std::invalid_argument>([&] { handle.wait(); }),
                HasSubstr(me == 0 ? "nothing" : "sent [1, 1] rows, but the output is for [2, 0]"));
    EXPECT_EQ(output, me == 0 ? (std::vector{0, 10}) : (std::vector{-1, -1}));
  });
}

TEST(Splits, ThatAreBadOnOneRankFailOnAll) {
  const std::vector<std::optional<Counts>> faults{Counts{1}, Counts{-1, 1}, Counts{2, 2},
                                                  std::nullopt};
  one_host(2).run([&](Communicator& communicator) {
    std::vector<int> values(3);
    for (const std::optional<Counts>& bad : faults) {
      const Handle everywhere = communicator.alltoall_async(view(values), bad);
      EXPECT_THROW(everywhere.wait(), std::invalid_argument);
      const Handle here =
          communicator.alltoall_async(view(values), communicator.rank() == 1 ? bad : Counts{1, 2});
      EXPECT_THAT(message_of<MismatchError>([&] { here.wait(); }),
                  HasSubstr("rank 1 has invalid ones"));
    }
    EXPECT_EQ(sum_of(communicator, 1), 2);
  });
}

}  // namespace
}  // namespace ringfuse::test

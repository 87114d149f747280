// Ranks that run out of data at different steps.
#include <gmock/gmock.h>

#include <optional>

#include "core/text.h"
#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using testing::HasSubstr;

class Join : public testing::TestWithParam<Job> {
 protected:
  static int ranks() { return int(GetParam().hosts.size()); }
};

TEST_P(Join, UnevenStepsEndAndNameTheLastRank) {
  GetParam().run([](Communicator& communicator) {
    // Each epoch's unnamed operations pair up only if the join has restarted their numbers.
    for (int last = 0; last < ranks(); ++last) {
      const auto steps_of = [&](int rank) { return 2 * ((rank + ranks() - 1 - last) % ranks()); };
      for (int step = 0; step < steps_of(communicator.rank()); ++step) {
        int wanted = 0;
        for (int rank = 0; rank < ranks(); ++rank) wanted += step < steps_of(rank) ? 1 << rank : 0;
        EXPECT_EQ(sum_of(communicator, 1 << communicator.rank()), wanted);
      }
      EXPECT_EQ(communicator.join(), last);
    }
    EXPECT_EQ(sum_of(communicator, 1), ranks());
  });
}

TEST_P(Join, RanksThatJoinTogetherAgreeOnTheLast) {
  std::vector<int> answers(ranks(), -1);
  GetParam().run(
      [&](Communicator& communicator) { answers[communicator.rank()] = communicator.join(); });
  EXPECT_THAT(answers, testing::Each(testing::AllOf(answers[0], testing::Ge(0))));
}

TEST_P(Join, JoinedRanksChangeNoReductionButCountInAnAverage) {
  // A zero from rank 0 would be the least of the first column and the greatest of the second.
  const auto values_on = [](int rank, std::int64_t rows) {
    return generate(
        2 * rows, [&](std::size_t i) { return Scalar(1 + (rank + i / 2) % 3) * (i % 2 ? -1 : 1); });
  };
  const auto check = [&](Communicator& communicator, ReduceOp op, DType dtype, std::int64_t rows) {
    std::vector<Scalars> inputs;
    for (int rank = 1; rank < ranks(); ++rank) inputs.push_back(values_on(rank, rows));
    if (op == ReduceOp::kAverage) inputs.emplace_back(2 * rows);
    Scalars wanted = reduced(op, inputs);
    for (Scalar& value : wanted) value = rounded(dtype, value);
    Table table(dtype, rows, 2, values_on(communicator.rank(), rows));
    communicator.allreduce(table.view(), table.view(), {.op = op});
    EXPECT_TRUE(agree(op, dtype, table.values(), wanted));
  };
  GetParam().run([&](Communicator& communicator) {
    for (const ReduceOp op :
         {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      if (communicator.rank() == 0) break;
      for (const DType dtype : {DType::kInt8, DType::kInt16, DType::kInt32, DType::kFloat16,
                                DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
        check(communicator, op, dtype, 3);
      }
      check(communicator, op, DType::kInt64, 2'501);  // Past the algorithms for small tensors.
    }
    communicator.join();
  });
}

TEST_P(Join, AStandInIsNeutralInAScaledAndCompressedGroup) {
  GetParam().run([](Communicator& communicator) {
    if (communicator.rank() == 1) {
      std::vector<float> floats{3, -5};
      std::vector<std::uint8_t> bytes{7};
      const std::vector views{view(floats), view(bytes)};
      const auto reduce = [&](ReduceOp op) {
        communicator.grouped_allreduce(
            views, views, {.op = op, .prescale = 2, .compression = Compression::kFloat16});
      };
      for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) reduce(op);
      EXPECT_THAT(floats, testing::ElementsAre(24, -40));
      EXPECT_THAT(bytes, testing::ElementsAre(56));
    }
    communicator.join();
  });
}

TEST_P(Join, WhatARankSubmittedBeforeItJoinedStillCounts) {
  GetParam().run([](Communicator& communicator) {
    std::vector<int> value{100};
    std::optional<Handle> early;
    if (communicator.rank() == 0) {
      early = communicator.allreduce_async(view(value), view(value),
                                           {.name = "early", .op = ReduceOp::kSum});
    } else {
      EXPECT_EQ(sum_of(communicator, 1, "late"), ranks() - 1);
      EXPECT_EQ(sum_of(communicator, 1, "early"), 100 + ranks() - 1);
    }
    communicator.join();
    if (!early) return;
    early->wait();
    EXPECT_EQ(value[0], 100 + ranks() - 1);
  });
}

TEST_P(Join, RefusesWhatNeedsTheJoinedRanksData) {
  GetParam().run([](Communicator& communicator) {
    std::vector<int> values(ranks());
    std::vector<int> share(1);
    const std::vector<std::pair<std::string, std::function<void()>>> calls{
        {"broadcast", [&] { communicator.broadcast(view(values), view(values), 0); }},
        {"allgather", [&] { communicator.allgather(view(values)); }},
        {"alltoall", [&] { communicator.alltoall_async(view(values)).wait(); }},
        {"reducescatter", [&] { communicator.reducescatter(view(values), view(share)); }}};
    if (communicator.rank() != 1) {
      for (const auto& [kind, call] : calls) {
        EXPECT_THAT(message_of<MismatchError>(call),
                    HasSubstr(kind + " is not supported with Join, and rank 1 joined"));
      }
      communicator.barrier();
      EXPECT_EQ(sum_of(communicator, 1), ranks() - 1);
    }
    communicator.join();
  });
}

TEST_P(Join, AnAllgatherMayAllowItAndGetsNoRowsFromThem) {
  GetParam().run([](Communicator& communicator) {
    if (communicator.rank() > 0) {
      std::vector<int> own{communicator.rank()};
      const Handle handle = communicator.grouped_allgather_async({view(own)}, {.allow_join = true});
      EXPECT_EQ(values_of(handle.result()),
                generate(ranks() - 1, [](std::size_t i) { return i + 1; }));
      EXPECT_EQ(handle.rows_by_rank()[0], 0);
    }
    communicator.join();
  });
}

TEST_P(Join, ErrorsAmongTheOthersDoNotDisturbAJoinedRank) {
  GetParam().run([](Communicator& communicator) {
    if (communicator.rank() > 0) {
      std::vector<int> values(communicator.rank() == 1 ? 2 : 3);
      EXPECT_THAT(
          message_of<MismatchError>([&] { communicator.allreduce(view(values), view(values)); }),
          testing::AllOf(HasSubstr("rank 1 has [2]"), testing::Not(HasSubstr("ranks 0"))));
      EXPECT_THROW(communicator.allreduce(view(values), view(values), {.prescale = HUGE_VAL}),
                   std::exception);
    }
    EXPECT_GT(communicator.join(), 0);
  });
}

TEST_P(Join, FailsIfAnotherRankLeavesInstead) {
  GetParam().run([](Communicator& communicator) {
    if (communicator.rank() != 1) {
      EXPECT_THROW(communicator.join(), ShutdownError);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Join, testing::ValuesIn(every_route()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace ringfuse::test

// A small blocking allreduce may skip the queue. Nobody must be able to tell.
#include <gmock/gmock.h>

#include <barrier>
#include <thread>

#include "core/dtype.h"
#include "core/text.h"
#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class SmallCalls : public testing::TestWithParam<Job> {
 protected:
  static int ranks() { return int(GetParam().hosts.size()); }
};

// With ranks that come in turns, the first waits in the queue, and the last finds all there.
void take_turns(const Communicator& communicator, int first) {
  std::this_thread::sleep_for((communicator.rank() + first) % communicator.size() * 300us);
}

TEST_P(SmallCalls, PairWithQueuedOnesInEveryDtypeAndSize) {
  GetParam().run([](Communicator& communicator) {
    int step = 0;
    for (const DType dtype : reducible_dtypes()) {
      if (is_complex(dtype) || dtype == DType::kBool) continue;
      // On both sides of what fits beside the flag, and of what travels in a header.
      for (const std::int64_t bytes : {8, 96, 104, 3000, 12'000}) {
        const std::int64_t count = bytes / std::int64_t(size_of(dtype));
        const ReduceOp op =
            std::array{ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kMax}[++step % 3];
        std::vector<Scalars> inputs;
        for (int rank = 0; rank < ranks(); ++rank) {
          inputs.push_back(generate(count, [&](auto i) { return (i * (rank + 2) + step) % 13; }));
        }
        Table table(dtype, count, 1, inputs[communicator.rank()]);
        TensorView tensor = table.view();
        tensor.strides.clear();
        const ReduceOptions options{.name = step % 2 == 0 ? "" : "x", .op = op};
        take_turns(communicator, step);
        if (communicator.rank() == step % 7) {
          communicator.allreduce_async(tensor, tensor, options).wait();
        } else {
          communicator.allreduce(tensor, tensor, options);
        }
        Scalars wanted = reduced(op, inputs);
        for (Scalar& value : wanted) value = rounded(dtype, value);
        EXPECT_TRUE(agree(op, dtype, table.values(), wanted)) << "step " << step;
      }
    }
  });
}

TEST_P(SmallCalls, FollowEachOtherWithNoPause) {
  GetParam().run([](Communicator& communicator) {
    for (int step = 0; step < 1000; ++step) {
      ASSERT_EQ(sum_of(communicator, step + communicator.rank()),
                step * ranks() + ranks() * (ranks() - 1) / 2);
    }
  });
}

TEST_P(SmallCalls, AreCheckedAndLeaveTheOutputAloneOnAMismatch) {
  GetParam().run([](Communicator& communicator) {
    const bool odd_one = communicator.rank() == 1;
    for (int first = 0; first < ranks(); ++first) {
      for (const std::string topic : {"shapes", "data types", "operation", "postscale"}) {
        std::vector<float> values(4, 7);
        TensorView tensor = view(values);
        ReduceOptions options;
        if (odd_one && topic == "shapes") tensor.shape = {2, 2};
        if (odd_one && topic == "data types") tensor.dtype = DType::kInt32;
        if (odd_one && topic == "operation") options.op = ReduceOp::kSum;
        if (odd_one && topic == "postscale") options.postscale = 2;
        take_turns(communicator, first);
        EXPECT_THAT(
            message_of<MismatchError>([&] { communicator.allreduce(tensor, tensor, options); }),
            HasSubstr(topic));
        EXPECT_THAT(values, testing::Each(7));
        EXPECT_EQ(sum_of(communicator, 1), ranks());
      }
    }
  });
}

TEST_P(SmallCalls, WithAnUnknownOpPublishNothing) {
  GetParam().run([](Communicator& communicator) {
    std::vector<int> value{1};
    take_turns(communicator, 0);
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): that is the mistake
    EXPECT_THROW(communicator.allreduce(view(value), view(value), {.op = ReduceOp(9)}),
                 std::invalid_argument);
    EXPECT_EQ(sum_of(communicator, 1), ranks());
  });
}

TEST_P(SmallCalls, CannotTakeANameThatIsNotYetFree) {
  std::barrier elsewhere(ranks());
  GetParam().run([&](Communicator& communicator) {
    std::vector<int> value{1};
    const Handle handle = communicator.allreduce_async(view(value), view(value), {.name = "x"});
    if (communicator.rank() != 1) handle.wait();
    elsewhere.arrive_and_wait();
    if (communicator.rank() == 1) {
      EXPECT_THAT(message_of<std::invalid_argument>([&] { sum_of(communicator, 1, "x"); }),
                  HasSubstr("still in flight"));
      handle.wait();
    } else {
      EXPECT_THROW(sum_of(communicator, 1, "x"), MismatchError);
    }
    EXPECT_EQ(sum_of(communicator, 1, "x"), ranks());
  });
}

TEST_P(SmallCalls, GoOnAfterAPeerHasJoined) {
  GetParam().run([](Communicator& communicator) {
    for (int step = 0; step < 3 * communicator.rank(); ++step) {
      EXPECT_EQ(sum_of(communicator, 1), ranks() - 1 - step / 3);
    }
    communicator.join();
    EXPECT_EQ(sum_of(communicator, 1), ranks());
  });
}

INSTANTIATE_TEST_SUITE_P(, SmallCalls,
                         testing::Values(one_host(2), one_host(3), host_each(3), Job{"aab"}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace ringfuse::test

// Ranks that leave, fail or are interrupted. Real deaths are tested with real processes.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <barrier>
#include <latch>
#include <thread>

#include "core/text.h"
#include "support/hooked_transport.h"
#include "support/job.h"
#include "support/keyboard.h"

namespace ringfuse::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// Calls `before_send` ahead of each message of a transfer.
Job with_hook(Job job, int rank, const std::function<void()>& before_send) {
  job.before_start = [=](GroupContext& group) {
    if (group.topology.rank() != rank) return;
    hook_transport(group).before_send = [=](int tag) {
      if (tag >= kFirstLaneTag) before_send();
    };
  };
  return job;
}

class Leaving : public testing::TestWithParam<Job> {};

TEST_P(Leaving, FailsWhatIsPendingOnEveryOtherRank) {
  const int ranks = int(GetParam().hosts.size());
  for (const int leaver : {0, ranks - 1}) {
    // Nobody else leaves until all have heard, so all must name the same rank.
    std::latch all_heard(ranks - 1);
    GetParam().run([&](Communicator& communicator) {
      std::vector<int> value{1};
      if (communicator.rank() == leaver) {
        communicator.barrier();
        std::this_thread::sleep_for(10ms);
        return;
      }
      const Handle announced = communicator.allreduce_async(view(value), view(value));
      communicator.barrier();
      const std::string cause =
          cat("Ringfuse has been shut down: rank ", leaver, " called shutdown");
      const std::string message = message_of<ShutdownError>([&] { announced.wait(); });
      EXPECT_THAT(message, HasSubstr("allreduce.noname.0: " + cause));
      EXPECT_THAT(message, HasSubstr(cat("; rank ", leaver, " left without submitting it")));
      EXPECT_THAT(message_of<ShutdownError>([&] { communicator.barrier(); }), HasSubstr(cause));
      all_heard.arrive_and_wait();
    });
  }
}

TEST_P(Leaving, AtOnceAfterAnOperationSpoilsNobodysResult) {
  for (int repeat = 0; repeat < 10; ++repeat) {
    GetParam().run([&](Communicator& communicator) {
      std::vector<int> values(100'000, communicator.rank() == 0 ? 5 : 0);
      communicator.broadcast(view(values), view(values), 0);
      communicator.shutdown();
      EXPECT_EQ(values.back(), 5);
    });
  }
}

TEST_P(Leaving, ReleasesThisRanksOwnWaitingThreads) {
  GetParam().run([](Communicator& communicator) {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 2; ++thread) {
      threads.emplace_back([&, thread] {
        const std::string unmatched = cat(communicator.rank(), '.', thread);
        EXPECT_THROW(sum_of(communicator, 1, unmatched), ShutdownError);
      });
    }
    std::this_thread::sleep_for(5ms);
    threads.emplace_back([&] { communicator.shutdown(); });
    communicator.shutdown();
  });
}

INSTANTIATE_TEST_SUITE_P(, Leaving, testing::ValuesIn(every_route()),
                         testing::PrintToStringParamName());

TEST(Failure, InTheMiddleOfATransferReachesEveryRank) {
  for (const Job& job : {host_each(4), Job{"aabb"}}) {
    for (const int lucky_sends : {0, 1, 5}) {
      int sends = 0;
      std::latch all_heard(4);
      with_hook(job, 3, [&] {
        if (sends++ == lucky_sends) throw Error("the cable melted");
      }).run([&](Communicator& communicator) {
        std::vector<float> values(500'000);
        EXPECT_THAT(
            message_of<ShutdownError>([&] { communicator.allreduce(view(values), view(values)); }),
            HasSubstr("rank 3 failed: the cable melted"));
        all_heard.arrive_and_wait();
      });
    }
  }
}

TEST(Failure, InTheMiddleOfATransferEndsTheSharingOfNewTensors) {
  std::latch all_checked(4);
  with_hook(Job{"aabb"}, 3, [] { throw Error("the cable melted"); }).run([&](Communicator& job) {
    const auto allocates_shared = [&] {
      constexpr std::int64_t kBytes = 4 << 20;
      return madvise(job.allocate(DType::kUInt8, {kBytes}).data, kBytes, MADV_REMOVE) == 0;
    };
    EXPECT_TRUE(allocates_shared());
    all_checked.arrive_and_wait();
    std::vector<float> values(500'000);
    EXPECT_THROW(job.allreduce(view(values), view(values)), ShutdownError);
    EXPECT_FALSE(allocates_shared());
  });
}

TEST(Interrupt, BetweenTransfersLeavesTheOperationRunning) {
  for (Job job : {one_host(2), host_each(2)}) {
    const auto keyboard = std::make_shared<Keyboard>();
    job.interrupter = keyboard;
    std::barrier elsewhere(2);
    job.run([&](Communicator& communicator) {
      std::vector<int> value{1};
      if (communicator.rank() == 1) elsewhere.arrive_and_wait();
      const Handle handle =
          communicator.allreduce_async(view(value), view(value), {.op = ReduceOp::kSum});
      if (communicator.rank() == 0) {
        keyboard->pressed = true;
        EXPECT_THROW(handle.wait(), Interrupted);
        elsewhere.arrive_and_wait();
      } else {
        handle.wait();
      }
      elsewhere.arrive_and_wait();
      handle.wait();
      EXPECT_EQ(value[0], 2);
    });
  }
}

TEST(Interrupt, InStartingATimelineLeavesNoPeerWaiting) {
  const auto keyboard = std::make_shared<Keyboard>();
  keyboard->pressed = true;
  std::latch interrupted(2);
  Job{.hosts = "aa", .interrupter = keyboard}.run([&](Communicator& communicator) {
    if (communicator.rank() == 0) {
      EXPECT_THROW(communicator.start_timeline("/dev/null"), Interrupted);
    }
    interrupted.arrive_and_wait();
    if (communicator.rank() == 1) {
      EXPECT_THAT(message_of<ShutdownError>([&] { communicator.start_timeline("/dev/null"); }),
                  HasSubstr("rank 0 failed: it was interrupted in start_timeline"));
    }
  });
}

TEST(Interrupt, InAFrozenTransferFailsTheCommunicator) {
  const auto keyboard = std::make_shared<Keyboard>();
  std::latch thawed(1);
  Job job = with_hook(host_each(2), 1, [&] {
    keyboard->pressed = true;
    thawed.wait();
  });
  job.interrupter = keyboard;
  job.run([&](Communicator& communicator) {
    std::vector<float> values(100'000);
    EXPECT_THAT(
        message_of<ShutdownError>([&] { communicator.allreduce(view(values), view(values)); }),
        HasSubstr("rank 0 failed: it was interrupted in the middle of a transfer"));
    if (communicator.rank() == 0) thawed.count_down();
  });
}

}  // namespace
}  // namespace ringfuse::test

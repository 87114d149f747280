// Programs that end only if the right thread does the work. A fault here shows as a hang.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <optional>
#include <random>
#include <thread>

#include "core/text.h"
#include "shm/waiter.h"
#include "support/job.h"

namespace ringfuse::test {
namespace {

using namespace std::chrono_literals;

// An asynchronous sum of ones.
class Ones {
 public:
  Ones(Communicator& communicator, const std::string& name)
      : ranks_(communicator.size()),
        handle_(communicator.allreduce_async(view(value_), view(value_),
                                             {.name = name, .op = ReduceOp::kSum})) {}

  [[nodiscard]] bool poll() const { return handle_.poll(); }
  [[nodiscard]] bool ready() const { return handle_.ready(); }
  void check() const {
    handle_.wait();
    EXPECT_EQ(value_[0], ranks_);
  }

 private:
  int ranks_;
  std::vector<int> value_{1};
  Handle handle_;
};

class Progress : public testing::TestWithParam<Job> {
 protected:
  static int ranks() { return int(GetParam().hosts.size()); }
};

TEST_P(Progress, ARankMaySubmitAndThenBlockElsewhere) {
  std::barrier elsewhere(ranks());
  GetParam().run([&](Communicator& communicator) {
    for (int waiter = 0; waiter < ranks(); ++waiter) {
      for (const bool waiter_comes_first : {true, false}) {
        if ((communicator.rank() == waiter) != waiter_comes_first) std::this_thread::sleep_for(5ms);
        const Ones sum(communicator, "x");
        if (communicator.rank() == waiter) sum.check();
        elsewhere.arrive_and_wait();
        sum.check();
      }
    }
  });
}

TEST_P(Progress, ALateSubmissionOfAnAnnouncedNameIsNoticed) {
  std::barrier elsewhere(ranks());
  GetParam().run([&](Communicator& communicator) {
    std::optional<Ones> sum;
    if (communicator.rank() != 1) sum.emplace(communicator, "x");
    communicator.barrier();  // It must pass although "x" is pending, and it announces "x".
    EXPECT_TRUE(!sum || !sum->poll());
    elsewhere.arrive_and_wait();
    if (!sum) sum.emplace(communicator, "x");
    if (communicator.rank() == 0) sum->check();
    elsewhere.arrive_and_wait();
    sum->check();
  });
}

TEST_P(Progress, PollingAloneFinishesAnOperation) {
  GetParam().run([](Communicator& communicator) {
    const Ones sum(communicator, "x");
    while (!sum.poll()) {
    }
    sum.check();
  });
}

TEST_P(Progress, ThreadsOfOneRankMayBlockInAnyOrder) {
  GetParam().run([](Communicator& communicator) {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        for (int step = 0; step < 20; ++step) {
          EXPECT_EQ(sum_of(communicator, thread + step, cat("thread ", thread)),
                    (thread + step) * communicator.size());
        }
      });
    }
  });
}

TEST_P(Progress, RandomMixesOfWaitingPollingAndSleepingEnd) {
  std::barrier elsewhere(ranks());
  GetParam().run([&](Communicator& communicator) {
    std::mt19937 random(communicator.rank());
    std::array<int, 4> order{0, 1, 2, 3};
    for (int repeat = 0; repeat < 60; ++repeat) {
      std::shuffle(order.begin(), order.end(), random);
      std::vector<Ones> sums;
      for (const int name : order) {
        sums.emplace_back(communicator, cat(name));
        if (random() % 4 == 0) std::ignore = sums[random() % sums.size()].poll();
        if (random() % 4 == 0) std::this_thread::sleep_for(random() % 600 * 1us);
      }
      if (random() % 2 == 0) sums[random() % sums.size()].check();
      elsewhere.arrive_and_wait();
      for (const Ones& sum : sums) sum.check();
    }
  });
}

TEST_P(Progress, OneThreadMayWaitForAnyOfManyOrForALimitedTime) {
  if (ranks() == 1) return;
  std::barrier elsewhere(ranks());
  GetParam().run([&](Communicator& communicator) {
    const std::uint64_t before = communicator.await_completions(0, 0us);
    if (communicator.rank() > 0) {
      elsewhere.arrive_and_wait();
      Ones(communicator, "second").check();
      elsewhere.arrive_and_wait();
      return Ones(communicator, "first").check();
    }
    const Ones first(communicator, "first");
    const Ones second(communicator, "second");
    EXPECT_EQ(communicator.await_completions(before, 2ms), before);
    elsewhere.arrive_and_wait();
    EXPECT_EQ(communicator.await_completions(before), before + 1);
    EXPECT_TRUE(second.ready() && !first.ready());
    elsewhere.arrive_and_wait();
    EXPECT_EQ(communicator.await_completions(before + 1), before + 2);
    first.check();
    second.check();
  });
}

TEST_P(Progress, AWaitForAnyCompletionEndsWithTheCommunicator) {
  GetParam().run([](Communicator& communicator) {
    const std::uint64_t before = communicator.await_completions(0, 0us);
    std::uint64_t after = before + 1;
    std::thread waiting([&] { after = communicator.await_completions(before); });
    std::this_thread::sleep_for(2ms);
    communicator.shutdown();
    waiting.join();
    EXPECT_EQ(after, before);
  });
}

TEST_P(Progress, ABarrierHoldsEveryRankUntilTheLastComes) {
  std::atomic<int> arrived{0};
  GetParam().run([&](Communicator& communicator) {
    std::this_thread::sleep_for(communicator.rank() * 3ms);
    ++arrived;
    communicator.barrier();
    EXPECT_EQ(arrived, ranks());
  });
}

INSTANTIATE_TEST_SUITE_P(, Progress, testing::ValuesIn(every_route()),
                         testing::PrintToStringParamName());

TEST(Buckets, StartAtOnceBetweenHosts) {
  Job job = host_each(2);
  job.settings.hold_back = 1h;
  job.run([](Communicator& communicator) {
    std::vector<float> values(100'000, float(2 * communicator.rank()));
    const Handle handle =
        communicator.allreduce_async(view(values), view(values), {.name = "x", .bucket = true});
    const TimePoint deadline = Clock::now() + 20s;
    while (!handle.ready() && Clock::now() < deadline) std::this_thread::yield();
    EXPECT_TRUE(handle.ready());
    handle.wait();
    EXPECT_THAT(values, testing::Each(1));
  });
}

TEST(Waiter, RunsItsErrandWhileItWaitsForALocalRank) {
  const Health health;
  Waiter waiter(health, nullptr);
  int polls = 0;
  {
    const Waiter::Errand errand(waiter, [&] { ++polls; });
    EXPECT_TRUE(waiter.until([&] { return polls == 3; }, {.peer = 1}));
  }
  EXPECT_FALSE(waiter.until([] { return false; }, {.peer = 1, .deadline = Clock::now() + 2ms}));
  EXPECT_EQ(polls, 3);
}

TEST(Waiter, PollsForWhatItsAlarmDoesNotTellOf) {
  class Silent final : public Alarm {
    void add(Doorbell& /*bell*/) override {}
    void remove(Doorbell& /*bell*/) noexcept override {}
  } alarm;
  const Health health;
  Waiter waiter(health, nullptr);
  waiter.listen_to(&alarm);
  const TimePoint spun = Clock::now() + std::chrono::milliseconds(5);
  int looks = 0;
  // Asleep on the alarm, it would look four times a second.
  EXPECT_TRUE(
      waiter.until([&] { return Clock::now() > spun && ++looks == 60; },
                   {.network = true, .polls = true, .deadline = spun + std::chrono::seconds(10)}));
}

TEST(Waiter, TheProgressThreadUsesItsSlackOnlyWhileTheProgramWorks) {
  struct Counted final : Alarm {
    void add(Doorbell& /*bell*/) override { ++times_set; }
    void remove(Doorbell& /*bell*/) noexcept override {}
    int times_set = 0;
  } alarm;
  const Health health;
  std::atomic<int> waiters = 0;
  Waiter waiter(health, nullptr);
  waiter.listen_to(&alarm);
  waiter.serve_background(waiters);
  const TimePoint past_any_spin = Clock::now() + 5ms;
  int later_looks = 0;
  EXPECT_TRUE(waiter.until(
      [&] {
        if (Clock::now() > past_any_spin && ++later_looks == 3) {
          EXPECT_EQ(alarm.times_set, 0);
          ++waiters;
        }
        return waiters > 0 && alarm.times_set > 0;
      },
      {.network = true, .slack = 1h, .deadline = Clock::now() + 10s}));
}

TEST(Waiter, SaysThatItDozesAndStopsWhenItIsRoused) {
  const Health health;
  Waiter waiter(health, nullptr);
  int looks = 0;
  std::vector<int> dozed_after;
  waiter.report_dozing([&] {
    dozed_after.push_back(looks);
    waiter.rouse();
  });
  const TimePoint deadline = Clock::now() + std::chrono::seconds(30);
  const auto look = [&] { return ++looks > 0 && dozed_after.size() == 2; };
  ASSERT_TRUE(
      waiter.until(look, {.network = true, .between_transfers = true, .deadline = deadline}));
  EXPECT_GT(dozed_after[1], dozed_after[0] + 1);
}

TEST(Names, StayInUseUntilAWaitOrPollReturns) {
  std::barrier elsewhere(2);
  one_host(2).run([&](Communicator& communicator) {
    const Ones first(communicator, "x");
    if (communicator.rank() == 0) first.check();
    elsewhere.arrive_and_wait();
    if (communicator.rank() == 1) {
      EXPECT_THAT(message_of<std::invalid_argument>([&] { Ones(communicator, "x").check(); }),
                  testing::HasSubstr("allreduce.x has the same name as another tensor"));
      first.check();
    } else {
      EXPECT_THROW(Ones(communicator, "x").check(), MismatchError);
    }
    Ones(communicator, "x").check();
  });
}

TEST(Owners, AreHeldUntilCompletionAndNoLonger) {
  one_host(2).run([](Communicator& communicator) {
    TensorView tensor = allocate(DType::kInt8, {0});
    const std::weak_ptr<void> memory = tensor.owner;
    if (communicator.rank() == 1) communicator.barrier();
    const Handle handle = communicator.allreduce_async(tensor, tensor);
    tensor = {};
    if (communicator.rank() == 0) {
      EXPECT_FALSE(memory.expired());
      communicator.barrier();
    }
    handle.wait();
    while (device_under_test() != kHost && !memory.expired()) std::this_thread::yield();
    EXPECT_TRUE(memory.expired());
  });
}

}  // namespace
}  // namespace ringfuse::test

// The clock here is the test's own, so every time is exact.
#include "tracing/phase_timer.h"

#include <gmock/gmock.h>

#include "api/communicator_factory.h"
#include "support/job.h"

namespace ringfuse::test {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

class PhaseTimerTest : public testing::Test {
 protected:
  [[nodiscard]] TimePoint at(int seconds) const { return zero_ + std::chrono::seconds(seconds); }

  void transfer(int begin, int end, std::size_t bytes) {
    phase_timer_.on_transfer_begin(at(begin));
    phase_timer_.on_transfer_end({bytes, true, false}, {Phase::kTransfer, at(begin), at(end)});
  }

  // Without the time before the first.
  std::vector<StepTimes> steps() {
    std::vector<StepTimes> all = phase_timer_.take_steps();
    std::erase_if(all, [](const StepTimes& step) { return step.number < 0; });
    return all;
  }

  static auto are(const std::vector<double>& seconds) {
    return Pointwise(DoubleNear(1e-9), seconds);
  }

  PhaseTimer phase_timer_;

 private:
  TimePoint zero_ = Clock::now() + std::chrono::hours(1);
};

TEST_F(PhaseTimerTest, WaitsComeOutOfThePhaseThatTheyFallIn) {
  phase_timer_.enter(Phase::kData, at(0));
  phase_timer_.enter(Phase::kForward, at(1));
  phase_timer_.enter(Phase::kBackward, at(3));
  transfer(4, 5, 1 << 20);  // Hidden behind the pass.
  phase_timer_.enter(Phase::kOptimizer, at(6));
  phase_timer_.on_block(at(7));
  transfer(13, 20, 1 << 20);
  phase_timer_.on_unblock(at(20));
  phase_timer_.enter(Phase::kOther, at(23));
  EXPECT_EQ(phase_timer_.enter(Phase::kData, at(28)), 1);

  const std::vector<StepTimes> all = steps();
  ASSERT_EQ(all.size(), 1);
  EXPECT_THAT(all[0].phases, are({1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(all[0].trains, 1);
  EXPECT_EQ(all[0].transferring, 8);
  EXPECT_EQ(all[0].network_bytes, 2 << 20);
  EXPECT_EQ(all[0].small_calls, 0);
}

TEST_F(PhaseTimerTest, AWaitThatSpansTwoStepsIsSplitBetweenThem) {
  phase_timer_.enter(Phase::kForward, at(0));
  phase_timer_.finish();
  phase_timer_.on_block(at(1));
  phase_timer_.enter(Phase::kForward, at(3));
  phase_timer_.on_unblock(at(7));
  phase_timer_.enter(Phase::kData, at(15));

  const std::vector<StepTimes> all = steps();
  ASSERT_EQ(all.size(), 2);
  EXPECT_THAT(all[0].phases, are({0, 1, 0, 0, 0, 2, 0}));
  EXPECT_THAT(all[1].phases, are({0, 8, 0, 0, 0, 4, 0}));
  EXPECT_EQ(all[0].trains + all[1].trains, 0);
}

TEST_F(PhaseTimerTest, TwoLoadersAndTwoModelsMakeOneStep) {
  for (const Phase phase : {Phase::kData, Phase::kOther, Phase::kData, Phase::kForward,
                            Phase::kForward, Phase::kBackward, Phase::kOptimizer}) {
    EXPECT_EQ(phase_timer_.enter(phase, at(0)), 0);
  }
  EXPECT_EQ(phase_timer_.enter(Phase::kForward, at(1)), 1);
}

TEST_F(PhaseTimerTest, AGpuIsDelayedByBlockingCallsAndByTheLastBucketOfEachPass) {
  constexpr PhaseTimer::GpuLaunch kPrefetch{8, false, false};
  constexpr PhaseTimer::GpuLaunch kLaunch{8, false, true};
  constexpr PhaseTimer::GpuLaunch kBlocking{8, true, true};
  std::vector<std::pair<PhaseTimer::GpuLaunch, GpuTimes>> launched;
  const auto launch = [&](PhaseTimer::GpuLaunch kind, int ready, int begin, int end) {
    launched.emplace_back(phase_timer_.on_gpu_launch(kind),
                          GpuTimes{at(ready), at(begin), at(end)});
  };
  for (const int zero : {0, 100}) {  // The host is two steps ahead of its GPU.
    phase_timer_.enter(Phase::kForward, at(zero));
    launch(kLaunch, zero, zero, zero + 5);  // A metric that nobody waits for yet.
    phase_timer_.enter(Phase::kBackward, at(zero + 1));
    launch(kLaunch, zero + 10, zero + 10, zero + 30);  // Hidden behind the pass.
    launch(kLaunch, zero + 40, zero + 40, zero + 43);
    launch(kPrefetch, zero + 1, zero + 43, zero + 45);
  }
  phase_timer_.enter(Phase::kOther, at(102));
  launch(kBlocking, 150, 150, 154);  // One call, in two batches.
  launch(kBlocking, 150, 154, 157);
  for (const auto& [mark, times] : launched) phase_timer_.on_gpu_transfer(mark, times);
  phase_timer_.stop();
  EXPECT_NEAR(steps().at(1).gpu_delay, 2 * 3 + 7, 1e-9);
}

TEST_F(PhaseTimerTest, AGpusWaitForALateRankIsNotTheLinksTime) {
  phase_timer_.enter(Phase::kForward, at(0));
  phase_timer_.on_gpu_transfer({1000, true, true}, {at(0), at(0), at(2)});
  phase_timer_.on_gpu_transfer({1000, true, true}, {at(10), at(10), at(30)});
  phase_timer_.on_gpu_transfer({4, true, true}, {at(40), at(40), at(41)});
  phase_timer_.enter(Phase::kOther, at(50));
  phase_timer_.stop();
  const StepTimes step = steps().at(0);
  EXPECT_NEAR(step.gpu_transferring, 2 + 2 + 1, 1e-9);
  EXPECT_NEAR(step.gpu_delay, 2 + 20 + 1, 1e-9);
}

TEST(PhaseTimer, CountsWhatEveryRouteTransfers) {
  for (const Job& job : every_route()) {
    job.run([](Communicator& communicator) {
      const auto phase_timer = std::make_shared<PhaseTimer>();
      CommunicatorFactory::attach(communicator, phase_timer);
      phase_timer->enter(Phase::kForward);
      for (int call = 0; call < 5; ++call) sum_of(communicator, 1);
      phase_timer->stop();
      if (communicator.size() == 1 || device_under_test() != kHost) return;
      const StepTimes step = phase_timer->take_steps().back();
      EXPECT_EQ(step.transfers, 5);
      EXPECT_EQ(step.bytes, 5 * sizeof(int));
    });
  }
}

}  // namespace
}  // namespace ringfuse::test

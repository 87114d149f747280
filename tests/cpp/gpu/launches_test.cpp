// What a training step costs the host and the GPU, in calls, copies, messages and memory.
#include <gmock/gmock.h>

#include "core/text.h"
#include "gpu/support.h"
#include "support/hooked_transport.h"

namespace ringfuse::test {
namespace {

using testing::Each;

struct GpuFloats {
  GpuFloats(std::size_t count, float value, Stream stream)
      : values(count, value), view(TensorView::of(values.data(), count)) {
    view.gpu = 0;
    view.stream = stream;
  }

  std::vector<float> values;
  TensorView view;
};

// Returns the messages between hosts, other than those of agreement, in each step.
std::vector<std::int64_t> train(Job job, int buckets, bool in_subset) {
  constexpr int kSteps = 4;
  job.settings.hold_back = std::chrono::hours(1);  // So a bucket that slept would never leave.
  std::atomic<std::int64_t> sent{0};
  job.before_start = [&](GroupContext& group) {
    if (group.job_rank() != 0) return;
    hook_transport(group).before_send = [&](int tag) { sent += tag % kTagsPerSet != kRoundTag; };
  };
  std::vector<std::int64_t> messages;
  job.run([&](Communicator& world) {
    std::optional<Communicator> subset;
    Communicator& set = in_subset ? subset.emplace(world.subset({0, 1})) : world;
    const int rank = world.rank();
    Stream stream = job.gpus->make_stream(rank);
    for (int step = 1; step <= kSteps; ++step) {
      for (int bucket = 0; bucket < buckets; ++bucket) {
        GpuFloats gradients(1001, float(2 * rank + step), stream);
        const Handle handle = set.allreduce_async(gradients.view, gradients.view,
                                                  {.name = cat(bucket), .bucket = true});
        while (!handle.ready()) std::this_thread::yield();  // Backward goes on meanwhile.
        handle.synchronize();
        EXPECT_THAT(gradients.values, Each(float(world.size() - 1 + step)));
      }
      EXPECT_EQ(job.gpus->calls(rank, "end_group"), step * buckets);
      EXPECT_EQ(job.gpus->calls(rank, "allreduce"), step * buckets);
      EXPECT_EQ(job.gpus->count(rank, "copies"), 0);
      if (rank == 0) messages.push_back(sent.exchange(0));
    }
  });
  return messages;
}

TEST(GpuStep, ThatRepeatsIsOneGroupABucketWithNoCopyVoteOrSleep) {
  for (const bool in_subset : {false, true}) {
    train(on_double(one_host(2)), 3, in_subset);
    EXPECT_THAT(train(on_double(host_each(2)), 3, in_subset),
                testing::ElementsAre(testing::Gt(0), 0, 0, 0));
  }
}

// The double refuses ncclAvg, which would turn in-switch reduction off.
TEST(GpuStep, ScalesInItsOwnKernelAndGivesNcclAPlainSum) {
  const Job job = on_double(one_host(2));
  job.run([&](Communicator& world) {
    for (const auto& [options, wanted] : {std::pair<ReduceOptions, float>({}, 3),
                                          {{.op = ReduceOp::kSum, .prescale = 2}, 12},
                                          {{.prescale = 4, .postscale = 0.5}, 6}}) {
      GpuFloats input(5000, float(2 + 2 * world.rank()), nullptr);
      GpuFloats output(5001, 0, nullptr);
      output.view.data = output.values.data() + 1;  // Off a vector's boundary.
      output.view.shape = {5000};
      world.allreduce(input.view, output.view, options);
      EXPECT_THAT(std::span(output.values).subspan(1), Each(wanted));
      EXPECT_THAT(input.values, Each(float(2 + 2 * world.rank())));
    }
    EXPECT_EQ(job.gpus->calls(world.rank(), "dense"), 4);  // No pass that a scale does not need.
  });
}

TEST(GpuStep, OneRankWithAStridedTensorMakesAllOfThemVote) {
  const Job job = on_double({"aab"});
  job.run([&](Communicator& world) {
    for (int step = 0; step < 5; ++step) {
      const GpuInts ints(80'000, 1);
      TensorView tensor = ints;
      tensor.shape = {40'000};
      const bool strided = world.rank() == step - 1;
      if (strided) tensor.strides = {8};
      world.allreduce_async(tensor, tensor, {.op = ReduceOp::kSum, .bucket = true}).synchronize();
      EXPECT_EQ(ints.values()[1], strided ? 1 : 3);
      EXPECT_EQ(ints.values()[39'998], 3);
    }
  });
}

TEST(GpuStep, ABlockingCallRunsOnItsCallersStreamAfterEarlierLaunches) {
  const Job job = on_double(one_host(1));
  job.run([&](Communicator& world) {
    sum_on_gpu(world, 1);
    Stream slow = job.gpus->make_stream(0);
    Stream quick = job.gpus->make_stream(0);
    const auto release = job.gpus->hold(slow);
    const GpuInts first(3, 1, slow);
    const GpuInts second(3, 1, quick);
    const ReduceOptions doubled{.op = ReduceOp::kSum, .postscale = 2};
    world.allreduce(first, first, doubled);
    world.allreduce(second, second, doubled);
    EXPECT_EQ(job.gpus->count(0, cat("groups on ", slow)), 1);
    EXPECT_EQ(job.gpus->count(0, cat("groups on ", quick)), 1);
    job.gpus->wait_until_still();
    EXPECT_THAT(second.values(), Each(1));  // They might share the fusion buffer.
    release();
    job.gpus->wait_until_still();
    EXPECT_THAT(second.values(), Each(2));
  });
}

TEST(GpuStep, AWaitOnTheSubmittingStreamLetsGoOfMemoryThatIsFreedInStreamOrder) {
  const Job job = on_double(one_host(2));
  job.run([&](Communicator& world) {
    Stream stream = job.gpus->make_stream(world.rank());
    const auto release = job.gpus->hold(stream);
    std::vector<GpuInts> memories;
    for (Stream waiter : {stream, job.gpus->make_stream(world.rank())}) {
      TensorView tensor = memories.emplace_back(100, 1, stream);
      const std::weak_ptr<void> owner = tensor.owner = std::make_shared<int>();
      tensor.stream_ordered = true;
      const Handle handle = world.allreduce_async(tensor, tensor, kSum);
      tensor = {};
      handle.wait(waiter);
      EXPECT_EQ(owner.expired(), waiter == stream);
    }
    release();
    world.shutdown();
    for (const GpuInts& memory : memories) EXPECT_THAT(memory.values(), Each(2));
  });
}

}  // namespace
}  // namespace ringfuse::test

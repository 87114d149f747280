// Work on a GPU ends, whatever the other ranks and NCCL do.
#include <gmock/gmock.h>

#include <barrier>

#include "api/communicator_factory.h"
#include "gpu/support.h"
#include "support/hooked_transport.h"

namespace ringfuse::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;

// Rank 1 stands still in `call`, so rank 0 waits for it within NCCL.
void expect_an_end_while_a_peer_freezes_in(const std::string& call, bool by_deadline) {
  Job job = on_double(one_host(2));
  if (by_deadline) job.settings.gpu_timeout = 200ms;
  job.gpus->ranks[1].freezes_in = call;
  job.run([&](Communicator& world) {
    Stream stream = job.gpus->make_stream(world.rank());
    const std::vector<TensorView> tensors{GpuInts(1, 1, stream), GpuInts(1, 1, stream)};
    std::jthread aborter;
    if (world.rank() == 0 && !by_deadline) {
      aborter = std::jthread([&] {
        for (const int rank : {0, 1}) job.gpus->await_call(rank, call);
        CommunicatorFactory::abort(world, "rank 1 is lost");
      });
    }
    EXPECT_THAT(message_of<ShutdownError>(
                    [&] { world.grouped_allreduce_async(tensors, tensors, kSum).synchronize(); }),
                HasSubstr(by_deadline ? "RINGFUSE_GPU_TIMEOUT_SECONDS" : "rank 1 is lost"));
    if (world.rank() != 0) return;
    if (aborter.joinable()) aborter.join();
    world.shutdown();  // It waits for the kernels to end.
    job.gpus->thaw();
  });
}

TEST(GpuAbort, EndsALaunchThatWaitsForAFrozenPeer) {
  expect_an_end_while_a_peer_freezes_in("end_group", false);
}

TEST(GpuAbort, EndsASetUpThatWaitsForAFrozenPeer) {
  expect_an_end_while_a_peer_freezes_in("create_comm", false);
}

// Rank 1 has published its bucket, but leaves before it hears that the round is over.
TEST(GpuAbort, EndsAKernelThatWaitsForARankThatHasLeft) {
  for (const bool in_subset : {false, true}) {
    Job job = on_double(host_each(2));
    std::array<HookedTransport*, 2> transports{};
    job.before_start = [&](GroupContext& group) {
      transports.at(group.job_rank()) = &hook_transport(group);
    };
    job.run([&](Communicator& world) {
      std::optional<Communicator> subset;
      Communicator& set = in_subset ? subset.emplace(world.subset({0, 1})) : world;
      sum_on_gpu(set, 1);
      transports.at(world.rank())->stands_still = world.rank() == 1;
      const GpuInts bucket(5, 1, job.gpus->make_stream(world.rank()));
      const Handle handle = set.allreduce_async(bucket, bucket, {.op = kSum.op, .bucket = true});
      if (world.rank() == 1) {
        while (job.gpus->calls(0, "end_group") < 2) std::this_thread::yield();
        set.shutdown();
      }
      EXPECT_THAT(message_of<ShutdownError>([&] { handle.synchronize(); }),
                  HasSubstr("called shutdown"));
    });
  }
}

TEST(GpuDeadline, EndsALaunchOrASetUpThatNobodyAborts) {
  for (const char* call : {"end_group", "create_comm"}) {
    expect_an_end_while_a_peer_freezes_in(call, true);
  }
}

TEST(GpuDeadline, FailsTheJobWhenAKernelHangsThoughAllRanksLive) {
  Job job = on_double({"ab"});
  std::barrier all(2);
  job.settings.gpu_timeout = 1s;
  job.run([&](Communicator& world) {
    Stream stream = job.gpus->make_stream(world.rank());
    std::function<void()> release = [] {};
    if (world.rank() == 1) release = job.gpus->hold(stream);
    const GpuInts tensor(3, 1, stream);
    const Handle handle = world.allreduce_async(tensor, tensor, {.name = "stuck"});
    EXPECT_THAT(message_of<ShutdownError>([&] { handle.synchronize(); }),
                AllOf(HasSubstr("allreduce.stuck has not finished on GPU 0 after 1 s"),
                      HasSubstr("RINGFUSE_GPU_TIMEOUT_SECONDS")));
    all.arrive_and_wait();
    release();
  });
}

TEST(GpuAbort, AnInterruptEndsAShutdownThatWaitsForTheGpu) {
  struct Pending final : Interrupter {
    void handle_signals() override {}
    bool interrupt_pending() override { return armed; }
    std::atomic<bool> armed{false};
  };
  const auto interrupter = std::make_shared<Pending>();
  Job job = on_double(one_host(2));
  job.interrupter = interrupter;
  std::barrier all(2);
  job.run([&](Communicator& world) {
    Stream stream = job.gpus->make_stream(world.rank());
    std::function<void()> release = [] {};
    if (world.rank() == 1) release = job.gpus->hold(stream);
    const GpuInts tensor(3, 1, stream);
    world.allreduce(tensor, tensor, kSum);
    if (world.rank() == 0) {
      interrupter->armed = true;
      world.shutdown();
      EXPECT_EQ(tensor.values()[0], 1);
    }
    all.arrive_and_wait();
    release();
  });
}

// The program could otherwise wait for ever in its own next call of CUDA.
TEST(GpuAbortDeathTest, AGpuThatDoesNotStopEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [](const std::string& freezes_in) {
    Job job = on_double(one_host(1));
    job.settings.gpu_abort_limit = 50ms;
    job.gpus->ranks[0].freezes_in = freezes_in;
    job.run([&](Communicator& world) {
      Stream stream = job.gpus->make_stream(0);
      if (freezes_in.empty()) std::ignore = job.gpus->hold(stream);
      const GpuInts tensor(3, 1, stream);
      world.allreduce(tensor, tensor, kSum);
      CommunicatorFactory::abort(world, "a peer is lost");
      while (job.gpus->count(0, "abort") == 0) std::this_thread::yield();
    });
  };
  for (const char* freezes_in : {"abort", ""}) {
    EXPECT_EXIT(run(freezes_in), testing::ExitedWithCode(1), "did not stop.*a peer is lost");
  }
}

// The double knows which releases keep a communicator's state in the thread that launched.
TEST(GpuAbort, TheThreadThatLaunchedMayEndBeforeTheCommunicator) {
  const Job job = on_double(one_host(2));
  job.gpus->ranks[0].nccl_version = job.gpus->ranks[1].nccl_version = 22501;
  job.run([&](Communicator& world) {
    const GpuInts tensor(3, 1, job.gpus->make_stream(world.rank()));
    const Handle handle = world.allreduce_async(tensor, tensor, kSum);
    while (!handle.ready()) std::this_thread::yield();  // So the progress thread launches.
    handle.synchronize();
    EXPECT_THAT(tensor.values(), testing::Each(2));
  });
}

}  // namespace
}  // namespace ringfuse::test

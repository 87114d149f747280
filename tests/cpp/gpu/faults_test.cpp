#include <gmock/gmock.h>

#include <barrier>

#include "api/communicator_factory.h"
#include "core/text.h"
#include "gpu/support.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// All ranks get the message, and the job goes on working, on the GPU too once the cause has gone.
void expect_refusal(const Job& job, const testing::Matcher<std::string>& message,
                    int second_gpu = 0) {
  job.run([&](Communicator& communicator) {
    EXPECT_THAT(message_of<Error>([&] { sum_on_gpu(communicator, 1); }), message);
    communicator.barrier();
    {
      const Machine::Lock lock = job.gpus->machine.lock();
      job.gpus->ranks[communicator.rank()].nccl_version = 22800;
    }
    EXPECT_EQ(sum_on_gpu(communicator, 1, communicator.rank() == 2 ? second_gpu : 0),
              communicator.size());
  });
}

TEST(GpuRefuses, TwoRanksOnOneGpu) {
  const Job job = on_double(one_host(3));
  job.gpus->ranks[0].identity = job.gpus->ranks[2].identity = "the only";
  job.gpus->ranks[2].gpus = 2;
  expect_refusal(job, AllOf(HasSubstr("ranks 0, 2 use the same GPU"), HasSubstr("set_device")), 1);
}

TEST(GpuRefuses, DifferentReleasesOfNccl) {
  const Job job = on_double({"aab"});
  job.gpus->ranks[2].nccl_version = 21903;
  expect_refusal(job, HasSubstr("ranks 0-1 have 22800; rank 2 has 21903"));
}

TEST(GpuRefuses, ARankWithoutNcclOrMemoryForTheBuffer) {
  for (const char* call : {"nccl_version", "allocate"}) {
    const Job job = on_double({"aab"});
    job.gpus->ranks[1].fault = {call};
    expect_refusal(job, HasSubstr(cat("on rank 1, ", call, " failed on purpose")));
  }
}

TEST(GpuRefuses, AResultThatDoesNotFit) {
  const Job job = on_double(one_host(2));
  job.gpus->ranks[1].fault = {"allocate"};
  job.run([](Communicator& communicator) {
    EXPECT_THAT(message_of<Error>([&] { communicator.allgather(GpuInts(1, 5)); }),
                HasSubstr("allgather.noname.0: on rank 1, allocate failed"));
    EXPECT_EQ(values_of(communicator.allgather(GpuInts(1, 5))), (Scalars{5, 5}));
  });
}

TEST(GpuRefuses, ATensorThatIsOnTheCpuElsewhere) {
  on_double(one_host(2)).run([](Communicator& communicator) {
    EXPECT_THAT(
        message_of<MismatchError>([&] { sum_on_gpu(communicator, 1, communicator.rank() - 1); }),
        HasSubstr("CPU/GPU device selection: rank 0 has the CPU; rank 1 has a GPU"));
    EXPECT_EQ(sum_on_gpu(communicator, 1), 2);
  });
}

TEST(GpuRefuses, WhatItCannotAddressOrOrder) {
  const Job job = on_double(one_host(1));
  job.run([&](Communicator& communicator) {
    const auto refusal = [&](const TensorView& tensor) {
      return message_of<Error>([&] { communicator.allgather(tensor); });
    };
    TensorView tensor = GpuInts(512, 1);
    tensor.shape.assign(9, 2);
    tensor.strides = {4, 8, 16, 32, 64, 128, 256, 512, 1024};
    EXPECT_THAT(refusal(tensor), HasSubstr("more than 8 strided dimensions"));
    tensor.shape = {2};
    tensor.strides = {6};
    EXPECT_THAT(refusal(tensor), HasSubstr("not aligned"));
    Stream capturing = job.gpus->make_stream(0);
    Machine::queue_of(capturing).capturing = true;
    EXPECT_THAT(refusal(GpuInts(1, 1, capturing)), HasSubstr("CUDA graph"));
    EXPECT_THAT(refusal(GpuInts(1, 1, nullptr, 7)), HasSubstr("there is no GPU 7"));
    EXPECT_EQ(sum_on_gpu(communicator, 3), 3);
  });
}

TEST(GpuFailure, InTheBackgroundAbortsEverySetAndRaisesOnEveryRank) {
  const Job job = on_double({"aab"});
  std::barrier all(3);
  job.run([&](Communicator& world) {
    Communicator again = world.subset({0, 1, 2});
    Stream stream = job.gpus->make_stream(world.rank());
    std::function<void()> release = [] {};
    if (world.rank() == 2) release = job.gpus->hold(stream);  // The others' kernels then hang.
    const GpuInts tensor(3, 1, stream);
    std::vector<Handle> handles;
    for (Communicator* set : {&world, &again}) {
      handles.emplace_back(set->allreduce_async(tensor, tensor, kSum)).wait();
    }
    all.arrive_and_wait();
    if (world.rank() == 1) {
      const Machine::Lock lock = job.gpus->machine.lock();
      job.gpus->ranks[1].background_error = "the network is down";
    }
    for (const Handle& handle : handles) {
      EXPECT_THAT(message_of<ShutdownError>([&] { handle.synchronize(); }),
                  HasSubstr("rank 1 failed: the network is down"));
    }
    EXPECT_THROW(sum_on_gpu(world, 1), ShutdownError);
    all.arrive_and_wait();
    release();
  });
}

// What an elastic job does when a rank is lost with the others' kernels waiting for it.
TEST(GpuFailure, AfterAnAbortFewerRanksMakeNewCommunicatorsOnTheSameGpus) {
  Job job = on_double({"aab"});
  std::barrier all(3);
  job.run([&](Communicator& world) {
    Stream stream = job.gpus->make_stream(world.rank());
    std::function<void()> release = [] {};
    if (world.rank() == 2) release = job.gpus->hold(stream);
    const GpuInts tensor(3, 1, stream);
    const Handle handle = world.allreduce_async(tensor, tensor, kSum);
    handle.wait();
    all.arrive_and_wait();
    if (world.rank() == 0) CommunicatorFactory::abort(world, "rank 2 is lost");
    EXPECT_THAT(message_of<ShutdownError>([&] { handle.synchronize(); }), HasSubstr("2 is lost"));
    all.arrive_and_wait();
    release();
  });
  job.hosts = "aa";
  job.run([](Communicator& world) { EXPECT_EQ(sum_on_gpu(world, 1), 2); });
}

// Each operation gives the right result or throws.
void use_every_call(GpuDouble& gpus, Communicator& communicator, const std::string& trace) {
  const GpuInts ints(2, 1, gpus.make_stream(communicator.rank()));
  const auto step = [&](int wanted, const std::function<Handle(const TensorView&)>& start,
                        bool gathers = false) {
    const GpuInts own(2, 1, TensorView(ints).stream);
    try {
      const Handle handle = start(own);
      handle.synchronize();
      EXPECT_EQ(*static_cast<int*>(gathers ? handle.result().data : own.values().data()), wanted)
          << trace;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(),
                  testing::AnyOf(HasSubstr("failed on purpose"), HasSubstr("called shutdown")))
          << trace;
    }
  };
  step(2, [&](const TensorView& own) {
    return communicator.grouped_allreduce_async({own, ints}, {own, ints}, kSum);
  });
  step(1, [&](const TensorView& own) { return communicator.allreduce_async(own, own); });
  step(1, [&](const TensorView& own) { return communicator.broadcast_async(own, own, 1); });
  step(
      1, [&](const TensorView& own) { return communicator.allgather_async(own); }, true);
  step(
      1, [&](const TensorView& own) { return communicator.alltoall_async(own); }, true);
  step(2, [&](const TensorView& own) {
    return communicator.reducescatter_async(GpuInts(4, 1), own, kSum);
  });
  step(1, [&](TensorView own) {
    own.dtype = DType::kFloat32;
    return communicator.allreduce_async(own, own, {.op = ReduceOp::kAdasum});
  });
}

TEST(GpuFailure, OfAnyCallGivesAnErrorAndNeverAHangOrAWrongResult) {
  const Job sound = on_double(host_each(2));
  sound.run(
      [&](Communicator& communicator) { use_every_call(*sound.gpus, communicator, "sound"); });
  ASSERT_GE(sound.gpus->ranks[0].calls.size(), 22);
  for (const auto& [call, count] : sound.gpus->ranks[0].calls) {
    for (const int occurrence : std::set{0, count / 2, count - 1}) {
      for (const bool for_good : {false, true}) {
        // A GPU that cannot be entered does not come back.
        if (for_good ? occurrence != count / 2 && call != "enter" : call == "enter") continue;
        const Job job = on_double(host_each(2));
        job.gpus->ranks[0].fault = {call, occurrence, for_good};
        job.run([&, name = call](Communicator& communicator) {
          use_every_call(*job.gpus, communicator, cat(name, ' ', occurrence, ' ', for_good));
        });
      }
    }
  }
}

}  // namespace
}  // namespace ringfuse::test

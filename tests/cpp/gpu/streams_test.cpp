// What orders Ringfuse's work against its caller's, when neither waits on the host.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "api/communicator_factory.h"
#include "core/text.h"
#include "gpu/support.h"
#include "net/secret.h"

namespace ringfuse::test {
namespace {

using testing::Each;

// Rank 0 has tensors that are not yet written, on streams that stand still, and reads the results
// on yet others. Each stream is let go only once all that could run without it has run.
bool results_are_right(GpuDouble& gpus, Communicator& communicator, int last_released) {
  const int rank = communicator.rank();
  std::array<Stream, 2> producers{gpus.make_stream(rank), gpus.make_stream(rank)};
  if (rank == 1) {
    const GpuInts ones(3, 1, producers[0]);
    const GpuInts more(3, 1, producers[0]);
    communicator.grouped_allreduce({ones, more}, {ones, more}, kSum);
    communicator.allgather_async(ones).wait();
    communicator.barrier();
    return true;
  }
  Stream consumer = gpus.make_stream(rank);
  std::vector<std::function<void()>> releases;
  std::vector<GpuInts> tensors;
  for (Stream producer : producers) {
    releases.push_back(gpus.hold(producer));
    const GpuInts& tensor = tensors.emplace_back(3, -100, producer);
    gpus.enqueue(producer, [tensor] { tensor.values().assign(3, 10); });
  }
  std::vector<int> seen;
  const std::vector<TensorView> views(tensors.begin(), tensors.end());
  communicator.grouped_allreduce(views, views, kSum);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    gpus.enqueue(producers[i], [&, i] { seen.push_back(tensors[i].values()[2]); });
  }
  // It is written again after the sum, so the allgather needs a wait of its own.
  releases.push_back(gpus.hold(producers[0]));
  gpus.enqueue(producers[0], [&] { tensors[0].values()[2] += 5; });
  {
    const Handle gathering = communicator.allgather_async(tensors[0]);
    gathering.wait(consumer);
    const TensorView result = gathering.result();
    const auto read = [&, data = static_cast<int*>(result.data)] {
      seen.push_back(gpus.memory.contains(data) && data[2] == 16 ? data[5] : -1);
    };
    gpus.enqueue(consumer, read);
    releases.push_back(gpus.hold(consumer));
    gpus.enqueue(consumer, read);  // By then the result has no owner left.
  }
  communicator.barrier();  // Both have launched everything.
  for (const int release : {1 - last_released, last_released, 2}) {
    gpus.wait_until_still();
    releases[release]();
  }
  communicator.shutdown();
  gpus.wait_until_still();
  releases.back()();
  gpus.wait_until_still();
  return seen == std::vector(4, 11);
}

// Returns whether the results were right for both orders of the producers.
bool run_with_ignored_wait(int ignored, int* waits = nullptr) {
  bool right = true;
  for (const int last_released : {0, 1}) {
    const Job job = on_double(one_host(2));
    job.gpus->ranks[0].ignored_wait = ignored;
    job.run([&](Communicator& communicator) {
      const bool own = results_are_right(*job.gpus, communicator, last_released);
      if (communicator.rank() == 0) right &= own;
    });
    if (waits != nullptr) *waits = job.gpus->calls(0, "wait");
  }
  return right;
}

TEST(Streams, EveryEventWaitIsNeededAndTogetherTheySuffice) {
  int waits = 0;
  EXPECT_TRUE(run_with_ignored_wait(-1, &waits));
  ASSERT_EQ(waits, 7);
  for (int wait = 0; wait < waits; ++wait) EXPECT_FALSE(run_with_ignored_wait(wait)) << wait;
}

TEST(Streams, TensorsLiveUntilTheGpuHasFinishedAndNoLonger) {
  const Job job = on_double(one_host(2));
  job.run([&](Communicator& communicator) {
    Stream stream = job.gpus->make_stream(communicator.rank());
    const auto release = job.gpus->hold(stream);
    TensorView tensor = GpuInts(100, 1, stream);
    const std::weak_ptr<void> memory = tensor.owner;
    const Handle handle = communicator.allreduce_async(tensor, tensor, kSum);
    tensor = {};
    handle.wait();
    job.gpus->wait_until_still();
    EXPECT_FALSE(handle.poll());
    EXPECT_FALSE(memory.expired());
    release();
    handle.synchronize();
    EXPECT_TRUE(handle.poll());
    while (!memory.expired()) std::this_thread::yield();
  });
}

TEST(Streams, ARankMayLeaveBeforeItsGpuHasFinished) {
  const Job job = on_double(one_host(2));
  job.run([&](Communicator& communicator) {
    const GpuInts tensor(50'000, 1, job.gpus->make_stream(communicator.rank()));
    std::optional<Handle> last;
    for (int step = 0; step < 5; ++step)
      (last = communicator.allreduce_async(tensor, tensor, kSum))->wait();
    if (communicator.rank() == 1) return;
    last->synchronize();
    EXPECT_THAT(tensor.values(), Each(32));
  });
}

TEST(Streams, ARankMayUseSeveralGpusWhateverTheirNumbers) {
  const Job job = on_double(one_host(2));
  job.gpus->ranks[0].gpus = job.gpus->ranks[1].gpus = 2;
  job.run([](Communicator& communicator) {
    for (const int slot : {0, 1, 0}) {
      EXPECT_EQ(sum_on_gpu(communicator, slot + 1, slot ^ communicator.rank()), 2 * slot + 2);
    }
  });
}

TEST(Streams, SmallTensorsShareOneCallAndALargeOneGoesInPlace) {
  const Job job = on_double(one_host(2));
  job.run([&](Communicator& communicator) {
    std::vector<TensorView> tensors{GpuInts(100'000, 1)};
    for (int i = 0; i < 161; ++i) tensors.push_back(GpuInts(1 + i % 40, 1));
    communicator.grouped_allreduce(tensors, tensors, kSum);
    EXPECT_EQ(job.gpus->calls(communicator.rank(), "allreduce"), 2);
    EXPECT_EQ(job.gpus->calls(communicator.rank(), "end_group"), 1);
    EXPECT_EQ(job.gpus->calls(communicator.rank(), "dense"), 2);
    for (const TensorView& tensor : tensors)
      EXPECT_EQ(static_cast<int*>(tensor.data)[tensor.count() - 1], 2);
  });
}

// To NVML both GPUs would seem busy, and neither host waits.
TEST(Streams, TheProfilerSeesWhichGpuWaitsForAnother) {
  constexpr auto kLate = std::chrono::milliseconds(100);
  const Job job = on_double(one_host(2));
  job.run([&](Communicator& world) {
    const auto phase_timer = std::make_shared<PhaseTimer>();
    CommunicatorFactory::attach(world, phase_timer);
    phase_timer->enter(Phase::kForward);
    phase_timer->enter(Phase::kBackward);
    Stream stream = job.gpus->make_stream(world.rank());
    const GpuInts tensor(3, 1, stream);
    const auto release = job.gpus->hold(stream);
    if (world.rank() == 0) release();
    world.allreduce(tensor, tensor);
    job.gpus->wait_until_still();
    if (world.rank() == 1) std::this_thread::sleep_for(kLate);
    const TimePoint released = Clock::now();
    if (world.rank() == 1) release();
    CommunicatorFactory::finish_gpu_work(world);
    const double at_most = in_seconds(Clock::now() - released);
    phase_timer->enter(Phase::kOther);
    world.allreduce(tensor, tensor);  // It shows that the first was the last of its pass.
    CommunicatorFactory::finish_gpu_work(world);
    phase_timer->stop();
    const double delay = phase_timer->take_steps().back().gpu_delay;
    EXPECT_TRUE(world.rank() == 0 ? delay >= in_seconds(kLate) : delay <= at_most) << delay;
  });
}

TEST(Streams, TheTimelineShowsWhenTheGpuDidTheWork) {
  const auto path =
      std::filesystem::temp_directory_path() / cat("ringfuse-test-", make_secret()[0]);
  const Job job = on_double(one_host(1));
  job.run([&](Communicator& communicator) {
    Stream stream = job.gpus->make_stream(0);
    communicator.start_timeline(path);
    const auto release = job.gpus->hold(stream);
    const GpuInts tensor(3, 1, stream);
    communicator.allreduce(tensor, tensor, {.name = "first"});
    communicator.broadcast(tensor, tensor, 0);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    { const Span span(communicator, "before the GPU"); }
    release();
  });
  std::map<std::string, nlohmann::json> events;
  for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream(path))) {
    if (event["ph"] != "E") events[event["name"]] = event;
  }
  std::filesystem::remove(path);
  const auto end_of = [&](const char* name) {
    return double(events[name]["ts"]) + double(events[name]["dur"]);
  };
  EXPECT_EQ(events["NCCL_ALLREDUCE"]["args"]["tensors"][0], "allreduce.first");
  EXPECT_LT(end_of("LAUNCH_BCAST"), events["before the GPU"]["ts"]);
  EXPECT_GT(end_of("NCCL_ALLREDUCE"), end_of("LAUNCH_BCAST"));
  EXPECT_GE(double(events["NCCL_BCAST"]["ts"]) + 0.01, end_of("NCCL_ALLREDUCE"));
}

}  // namespace
}  // namespace ringfuse::test

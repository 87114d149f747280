#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <list>
#include <span>

#include "core/clock.h"
#include "core/text.h"
#include "gpu/gpu_double.h"
#include "gpu/grid.h"

namespace ringfuse::test {

// The CUDA half of one rank's double.
class DoubleCuda : public cuda::Api {
 public:
  DoubleCuda(std::shared_ptr<GpuDouble> job, int rank) : job_(std::move(job)), rank_(rank) {}

  int gpu_count() override {
    const Lock lock = call("gpu_count", false);
    return me().gpus;
  }

  std::string identity_of(int gpu) override {
    const Lock lock = call("identity_of", false);
    return cat(me().identity, ' ', gpu);
  }

  int gpu_of(const void* /*memory*/) override {
    const Lock lock = call("gpu_of", false);
    return me().gpu_of_memory;
  }

  void enter(int gpu) override {
    const Lock lock = call("enter", false);
    if (gpu >= me().gpus) throw Error(cat("there is no GPU ", gpu));
    entered().push_back(gpu);
    ++job_->threads_on_gpus;
  }

  void leave() noexcept override {
    entered().pop_back();
    --job_->threads_on_gpus;
  }

  Stream create_stream() override {
    const Lock lock = call("create_stream");
    ++me().counts[cat("streams on GPU ", entered().back())];
    return machine().make_stream(rank_, entered().back());
  }

  void destroy_stream(Stream /*stream*/) noexcept override {}

  bool is_capturing(Stream stream) override {
    const Lock lock = call("is_capturing");
    return stream != nullptr && Machine::queue_of(stream).capturing;
  }

  cuda::Event create_event(bool timed) override {
    const Lock lock = call("create_event");
    return reinterpret_cast<cuda::Event>(&events_.emplace_back(EventState{timed}));
  }

  void destroy_event(cuda::Event /*event*/) noexcept override {}

  void record(cuda::Event event, Stream stream) override {
    Lock lock = call("record");
    const auto time = state_of(event).time = std::make_shared<std::optional<TimePoint>>();
    enqueue(lock, stream, [time] { return (*time = Clock::now()).has_value(); });
  }

  void wait(Stream stream, cuda::Event event) override {
    Lock lock = call("wait");
    if (me().calls["wait"] - 1 == me().ignored_wait) return;
    enqueue(lock, stream, [time = state_of(event).time] { return time->has_value(); });
  }

  bool has_happened(cuda::Event event) override {
    const Lock lock = call("has_happened");
    return state_of(event).time->has_value();
  }

  double seconds_between(cuda::Event begin, cuda::Event end) override {
    const Lock lock = call("seconds_between");
    EXPECT_TRUE(state_of(begin).timed && state_of(end).timed);
    const Duration between = state_of(end).time->value() - state_of(begin).time->value();
    return std::chrono::duration<double>(between).count();
  }

  void* allocate(std::size_t bytes, Stream stream) override {
    Lock lock = call("allocate");
    void* memory = new_memory(bytes);
    // What was written before this point in the stream is lost.
    enqueue(lock, stream, [=] { return std::memset(memory, 0xa5, bytes) != nullptr; });
    return memory;
  }

  void release(void* memory, Stream stream) noexcept override {
    Lock lock = machine().lock();
    enqueue(lock, stream, [job = job_.get(), memory] {
      EXPECT_EQ(job->memory.erase(memory), 1);
      return true;
    });
  }

  void launch(const cuda::DenseCopy& table, Stream stream) override {
    start("dense", table, stream);
    const Lock lock = machine().lock();
    for (const cuda::DenseEntry& entry : std::span(table.entries, table.size)) {
      const std::size_t offset = entry.position * size_of(table.conversion.wire);
      if (entry.tensor != table.buffer + offset) ++me().counts["copies"];
    }
  }
  void launch(const cuda::GeneralCopy& table, Stream stream) override {
    start("general", table, stream);
    const Lock lock = machine().lock();
    me().counts["copies"] += int(table.size);
  }
  void launch(const cuda::AdasumStep& step, Stream stream) override {
    start("adasum", step, stream);
  }

  void begin_range(const std::string& /*name*/) override {}
  void end_range() noexcept override {}

 protected:
  using Lock = Machine::Lock;

  Machine& machine() { return job_->machine; }
  GpuDouble::Rank& me() { return job_->ranks[rank_]; }

  // Counts the call, and fails it if the test has asked for that.
  Lock call(const std::string& name, bool needs_gpu = true) {
    Lock lock = machine().lock();
    EXPECT_TRUE(!needs_gpu || !entered().empty()) << name << " was called outside a GPU";
    GpuDouble::Rank& rank = me();
    const int occurrence = rank.calls[name]++;
    machine().wait_until(lock, [&] { return rank.freezes_in != name; });
    if (!rank.fault) return lock;
    const bool due = rank.fault->call == name && rank.fault->occurrence == occurrence;
    if (!due && !(rank.faulted && rank.fault->for_good)) return lock;
    rank.faulted = true;
    if (rank.fault->for_good) lose_gpu();
    throw Error(cat(name, " failed on purpose"));
  }

  void enqueue(Lock& lock, Stream stream, Machine::Task task) {
    if (stream != nullptr) {
      EXPECT_EQ(Machine::queue_of(stream).rank, rank_);
      EXPECT_EQ(Machine::queue_of(stream).gpu, entered().back());
    }
    machine().enqueue(lock, stream, std::move(task));
  }

  void* new_memory(std::size_t bytes) {
    const TensorView memory = TensorView::allocate(DType::kUInt8, {std::int64_t(bytes)});
    job_->memory[memory.data] = {rank_, memory.owner};
    return std::memset(memory.data, 0xa5, bytes);
  }

  virtual void lose_gpu() { machine().drop_tasks_of(rank_); }

  static std::vector<int>& entered() {
    static thread_local std::vector<int> gpus;
    return gpus;
  }

  std::shared_ptr<GpuDouble> job_;  // NOLINT(readability-identifier-naming)
  int rank_;                        // NOLINT(readability-identifier-naming)

 private:
  struct EventState {
    bool timed;
    std::shared_ptr<std::optional<TimePoint>> time{};  // Of its last recording.
  };

  static EventState& state_of(cuda::Event event) { return *reinterpret_cast<EventState*>(event); }

  template <class Work>
  void start(const char* kernel, const Work& work, Stream stream) {
    Lock lock = call(kernel);
    EXPECT_GT(work.blocks(), 0);
    enqueue(lock, stream, [work] {
      run_grid(work);
      return true;
    });
  }

  std::list<EventState> events_;
};

}  // namespace ringfuse::test

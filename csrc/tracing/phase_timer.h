#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/clock.h"
#include "core/gpu_times.h"
#include "ringfuse/export.h"

namespace ringfuse {

// The program names the first five. The engine's waits are taken out of them, as the last two.
enum class Phase : std::uint8_t {
  kData,
  kForward,
  kBackward,
  kOptimizer,
  kOther,
  kWaiting,
  kTransfer
};

// NumPy reads these as rows of doubles. Times are in seconds of the steady clock.
struct StepTimes {
  double number = -1;  // Stays so for the time before the first step.
  double trains = 0;
  double begin = 0;
  std::array<double, 7> phases{};
  double transfers = 0, transferring = 0;  // Also while the program did something else.
  double bytes = 0, network_bytes = 0, compressible_bytes = 0;
  // Waits for only a few bytes: their number, their time with the gaps in a burst of them, and the
  // part of it that is in `phases` as waiting or transfer.
  double small_calls = 0, small_calling = 0, small_blocked = 0;
  // On a GPU: the time that its transfers need, without waits for other ranks' GPUs, and the time
  // for which they held training up. Both count in the step that the host has reached.
  double gpu_transferring = 0, gpu_delay = 0;
  // The step's last round of the whole job. It ends on all ranks at once, which relates clocks.
  double round = 0, agreed = 0;
};

struct TimedSpan {
  Phase phase;
  TimePoint begin, end;
  std::string collective{};  // If this is a transfer, whether or not the program waited for it.
  std::string tensor{};      // The first.
  std::size_t tensors = 0, bytes = 0;
};

// Divides a process's time into steps and their phases, for the profiler. Any thread may call it.
class RINGFUSE_API PhaseTimer {
 public:
  struct Traffic {
    std::size_t bytes;
    bool uses_network, is_compressible;
  };
  struct GpuLaunch {
    std::size_t bytes;
    bool blocks;  // Whether the GPU's computation stands still for it.
    bool reduces;
    std::optional<std::int64_t> backward{};  // The step in whose backward pass it is launched.
  };

  // Data after a forward pass begins a step, as does a forward pass in a step that is finished: by
  // a backward pass, an optimizer or `finish`. Returns the number of the step.
  std::int64_t enter(Phase phase, TimePoint now = Clock::now());
  // For a graph, which can only tell afterwards: the time up to `end` was `phase`.
  void record(Phase phase, TimePoint end);
  void finish();
  // Ends the last step where its last phase ended.
  void stop();

  void keep_spans(bool keeps);
  [[nodiscard]] bool keeps_spans() const;
  // What has ended since the last call.
  std::vector<StepTimes> take_steps(TimePoint now = Clock::now());
  std::vector<TimedSpan> take_spans();

  void on_submit();
  void on_block(TimePoint now);
  void on_unblock(TimePoint now);
  void on_agreement(std::uint64_t round, TimePoint now);
  void on_transfer_begin(TimePoint now);
  void on_transfer_end(const Traffic& traffic, TimedSpan span);
  // Fills in `backward`.
  [[nodiscard]] GpuLaunch on_gpu_launch(GpuLaunch launch) const;
  void on_gpu_transfer(GpuLaunch launch, const GpuTimes& times);

 private:
  using Lock = std::lock_guard<std::mutex>;

  // A time in which some thread was blocked, and that no phase has claimed yet.
  struct Wait {
    Phase phase;
    TimePoint begin, end;
    std::thread::id thread;
  };

  void begin_step_if_due(Phase phase);
  void end_step();
  void note_wait(TimePoint now);
  void charge(Phase phase, TimePoint end);
  void keep(TimedSpan span);
  void add_gpu_delay(const GpuTimes& times);

  mutable std::mutex mutex_;
  Phase phase_ = Phase::kOther;
  TimePoint charged_ = Clock::now();
  bool has_forward_ = false, is_finished_ = false, keeps_spans_ = false;
  StepTimes step_;
  std::vector<StepTimes> steps_;
  std::vector<TimedSpan> spans_;

  int blocked_ = 0, transferring_ = 0;
  std::thread::id blocker_;
  TimePoint changed_, blocked_since_, last_small_call_;
  std::size_t bytes_while_blocked_ = 0;
  std::deque<Wait> waits_;

  std::optional<std::int64_t> gpu_backward_;
  GpuTimes last_of_backward_{};
  TimePoint gpu_delayed_until_;
  std::map<int, double> least_seconds_a_byte_;  // By the bit width of a transfer's bytes.
};

}  // namespace ringfuse

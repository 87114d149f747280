#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/clock.h"
#include "core/failure_relay.h"
#include "core/gpu_times.h"
#include "core/settings.h"
#include "cuda/clique.h"
#include "cuda/ordering.h"

namespace ringfuse::cuda {

// Follows a rank's work on its GPUs. It keeps tensors alive until the GPU is done with them, and
// turns NCCL's background errors and missed deadlines into a failure of the job. On any failure it
// aborts the communicators, whose kernels would otherwise wait for ever. Its thread starts on first
// use.
class Watchdog {
 public:
  struct Ticket {
    std::string label;
    std::shared_ptr<Launch> launch;
    std::shared_ptr<Clique> clique;
    GpuReport report;  // If there is one, the launch has a `begin`.
    std::vector<std::shared_ptr<void>> owners{};
    TimePoint unfinished_at = Clock::now();
  };

  // Puts a deadline on calls of NCCL that may wait for other ranks. Only the turn's holder has one.
  class [[nodiscard]] InNccl {
   public:
    InNccl(Watchdog& watchdog, const std::string& label);
    InNccl(const InNccl&) = delete;
    InNccl& operator=(const InNccl&) = delete;
    ~InNccl();

   private:
    Watchdog& watchdog_;
  };

  Watchdog(FailureRelay& failures, const Settings& settings, int rank);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void guard(const std::shared_ptr<Clique>& clique);
  void watch(Ticket ticket);

  // CUDA blocks a thread that launches too far ahead, and no failure could reach it there.
  [[nodiscard]] bool has_room();
  // Returns once all that was launched so far has finished, or been aborted. An interrupt fails
  // the job.
  void drain(Interrupter* interrupter);
  // Drains, and says whether anything has ever been launched. If so, it throws the job's failure.
  bool finish_work(Interrupter* interrupter);

  [[nodiscard]] bool has_failed();
  // Fails the job, and returns once the communicators are aborted.
  void fail(const std::string& cause);

 private:
  using Lock = std::unique_lock<std::mutex>;

  // What the thread is waiting to see the end of.
  struct Wait {
    std::string label;
    TimePoint since = Clock::now();
    bool warned = false;
  };

  void run();
  bool has_finished(Ticket& ticket);
  void check_deadline(Lock& lock, Wait& wait, const std::string& goal);
  void report_times(const Ticket& ticket);
  void note_failure(const std::string& reason);
  void abort_all(const std::vector<std::weak_ptr<Clique>>& cliques,
                 const std::string& reason) const;
  [[noreturn]] void give_up(const std::string& reason) const;
  void lose(Launch& launch) const;

  FailureRelay& failures_;
  const Settings& settings_;
  Log log_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable retired_;
  std::vector<std::weak_ptr<Clique>> cliques_;
  std::deque<Ticket> tickets_;
  std::optional<Wait> in_nccl_;
  std::uint64_t retired_count_ = 0;
  std::uint64_t watched_count_ = 0;
  std::optional<std::string> failure_;
  TimePoint failed_at_;
  bool asleep_ = false;
  bool stopping_ = false;
  // The thread's own: by GPU, the last timed event and when it happened.
  std::map<int, std::pair<EventPtr, TimePoint>> clocks_;
  std::shared_future<void> aborted_;
  std::thread thread_;
};

}  // namespace ringfuse::cuda

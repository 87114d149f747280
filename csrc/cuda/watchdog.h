#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/clock.h"
#include "core/failure_relay.h"
#include "cuda/clique.h"
#include "cuda/ordering.h"

namespace ringfuse::cuda {

// Follows a rank's work on its GPUs after the launch. It keeps tensors alive until the GPU is done
// with them, turns NCCL's background errors into a failure of the job, and on any failure aborts
// the communicators, whose kernels would otherwise wait for ever. Its thread starts on first use.
class Watchdog {
 public:
  struct Ticket {
    std::shared_ptr<Launch> launch;
    std::shared_ptr<Clique> clique;
    std::vector<std::shared_ptr<void>> owners;
    // Gets the work's beginning and end by the host's clock, if the launch has a `begin`.
    std::function<void(TimePoint, TimePoint)> report;
    TimePoint unfinished_at = Clock::now();
  };

  Watchdog(FailureRelay& failures, int rank);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void guard(const std::shared_ptr<Clique>& clique);
  void watch(Ticket ticket);

  // CUDA blocks a thread that launches too far ahead, and no failure could reach it there.
  [[nodiscard]] bool has_room();
  // Returns once all that was launched so far has finished, or been aborted.
  void drain();

  [[nodiscard]] bool has_failed();
  // Fails the job, and returns once the communicators are aborted.
  void fail(const std::string& cause);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void run();
  bool has_finished(Ticket& ticket);
  void report_times(const Ticket& ticket);
  void note_failure(const std::string& reason);
  void lose(Launch& launch) const;

  FailureRelay& failures_;
  int rank_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable retired_;
  std::vector<std::weak_ptr<Clique>> cliques_;
  std::deque<Ticket> tickets_;
  std::uint64_t retired_count_ = 0;
  std::uint64_t watched_count_ = 0;
  std::optional<std::string> failure_;
  bool asleep_ = false;
  bool stopping_ = false;
  // The thread's own: by GPU, the last timed event and when it happened.
  std::map<int, std::pair<EventPtr, TimePoint>> clocks_;
  std::vector<std::shared_future<void>> aborts_;
  std::thread thread_;
};

}  // namespace ringfuse::cuda

#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <random>
#include <thread>

#include "ringfuse/tensor.h"

namespace ringfuse::test {

// The streams of all the GPUs in a job. One thread runs their work late, and in any order that
// their waits allow. The null stream stands for the calling thread, which does its work at once:
// that lets a test treat a GPU tensor like any other memory.
class Machine {
 public:
  using Lock = std::unique_lock<std::mutex>;
  // Tried whenever it is first in its stream, until it says that it has finished.
  using Task = std::function<bool()>;

  struct Queue {
    int rank;
    int gpu;
    std::deque<Task> tasks{};
    bool capturing = false;
  };

  Machine();
  ~Machine();

  // Tasks run with this held, and everything else here needs it.
  Lock lock() { return Lock(mutex_); }

  Stream make_stream(int rank, int gpu);
  static Queue& queue_of(Stream stream) { return *static_cast<Queue*>(stream); }
  void enqueue(Lock& lock, Stream stream, Task task);
  // Blocks the calling thread. Whoever makes `ready` true must `stir`.
  void wait_until(Lock& lock, const std::function<bool()>& ready) { progressed_.wait(lock, ready); }
  // Says that a task may now be able to finish.
  void stir();
  // Returns once no task can run.
  void wait_until_still(Lock& lock);
  // As when a GPU is lost: the rank's tasks never run.
  void drop_tasks_of(int rank);

  [[nodiscard]] std::size_t unfinished_tasks() const;
  std::mt19937& random() { return random_; }

 private:
  void run();
  bool run_any_task();

  std::mutex mutex_;
  std::condition_variable stirred_;
  std::condition_variable progressed_;
  std::list<Queue> queues_;
  std::mt19937 random_{1};
  bool still_ = true;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ringfuse::test

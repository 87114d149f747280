#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "core/clock.h"

namespace ringfuse {

// One thread for the slow chores of all of a rank's process sets. It exists while there are tasks,
// and sleeps without a timeout while none is due. Thread-safe.
class Ticker {
 public:
  // Returns whether it is due again.
  using Task = std::function<bool()>;

  explicit Ticker(Duration tick) : tick_(tick) {}

  [[nodiscard]] Duration tick() const { return tick_; }

  void add(const Task& task);
  // It is not running once this returns. Harmless for one that is not there, as is `request`.
  void remove(const Task& task);
  // Runs it at the next tick, so a stream of requests wakes the thread only that often.
  void request(const Task& task);

 private:
  void run();

  const Duration tick_;
  std::mutex starting_;  // Or ending the thread.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<const Task*> tasks_;
  std::set<const Task*> due_;
  const Task* running_ = nullptr;
  std::thread thread_;
};

}  // namespace ringfuse

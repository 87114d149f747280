#include "diagnostics/ticker.h"

#include <utility>

#include "core/os/thread.h"

namespace ringfuse {

void Ticker::add(const Task& task) {
  const std::scoped_lock locks(starting_, mutex_);
  if (tasks_.empty()) thread_ = start_thread("ringfuse-stall", [this] { run(); });
  tasks_.insert(&task);
}

void Ticker::remove(const Task& task) {
  const std::lock_guard starting(starting_);
  std::unique_lock lock(mutex_);
  if (tasks_.erase(&task) == 0) return;
  due_.erase(&task);
  changed_.wait(lock, [&] { return running_ != &task; });
  if (!tasks_.empty()) return;
  changed_.notify_all();
  lock.unlock();
  thread_.join();
}

void Ticker::request(const Task& task) {
  const std::lock_guard lock(mutex_);
  if (tasks_.contains(&task) && due_.insert(&task).second) changed_.notify_all();
}

void Ticker::run() {
  const auto is_over = [&] { return tasks_.empty(); };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_over() || !due_.empty(); });
    if (changed_.wait_for(lock, tick_, is_over)) return;
    for (const Task* task : std::exchange(due_, {})) {
      if (!tasks_.contains(task)) continue;
      running_ = task;
      lock.unlock();
      const bool is_due_again = (*task)();
      lock.lock();
      running_ = nullptr;
      if (is_due_again && tasks_.contains(task)) due_.insert(task);
      changed_.notify_all();
    }
  }
}

}  // namespace ringfuse

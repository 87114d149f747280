#include "gpu/machine.h"

#include <algorithm>

namespace ringfuse::test {

Machine::Machine() : thread_([this] { run(); }) {}

Machine::~Machine() {
  Lock held = lock();
  stopping_ = true;
  stir();
  held.unlock();
  thread_.join();
}

Stream Machine::make_stream(int rank, int gpu) { return &queues_.emplace_back(Queue{rank, gpu}); }

void Machine::enqueue(Lock& lock, Stream stream, Task task) {
  if (stream == nullptr) return progressed_.wait(lock, task);
  queue_of(stream).tasks.push_back(std::move(task));
  stir();
}

void Machine::stir() {
  still_ = false;
  stirred_.notify_one();
}

void Machine::wait_until_still(Lock& lock) {
  progressed_.wait(lock, [&] { return still_; });
}

void Machine::drop_tasks_of(int rank) {
  for (Queue& queue : queues_) {
    if (queue.rank == rank) queue.tasks.clear();
  }
}

std::size_t Machine::unfinished_tasks() const {
  std::size_t count = 0;
  for (const Queue& queue : queues_) count += queue.tasks.size();
  return count;
}

void Machine::run() {
  Lock held = lock();
  while (!stopping_) {
    if (random_() % 16 == 0) {
      const std::chrono::microseconds delay(random_() % 200);
      held.unlock();
      std::this_thread::sleep_for(delay);
      held.lock();
    }
    still_ = true;  // A task that does a part of its work stirs.
    if (run_any_task()) still_ = false;
    progressed_.notify_all();
    stirred_.wait(held, [&] { return !still_ || stopping_; });
  }
}

bool Machine::run_any_task() {
  std::vector<Queue*> busy;
  for (Queue& queue : queues_) {
    if (!queue.tasks.empty()) busy.push_back(&queue);
  }
  std::shuffle(busy.begin(), busy.end(), random_);
  for (Queue* queue : busy) {
    if (!queue->tasks.front()()) continue;
    queue->tasks.pop_front();
    return true;
  }
  return false;
}

}  // namespace ringfuse::test

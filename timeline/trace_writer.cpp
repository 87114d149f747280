#include "timeline/trace_writer.h"

#include <pthread.h>

namespace timeline {
namespace {

constexpr std::chrono::milliseconds kFlushDelay{20};
// Bounds the memory that a slow disk can tie up.
constexpr std::size_t kLongestQueue = 1'000'000;

}  // namespace

TraceWriter::TraceWriter(TraceFile& file) : file_(file), thread_([this] { run(); }) {}

void TraceWriter::post(Entry entry) {
  if (closed_) return;
  const std::lock_guard lock(mutex_);
  if (queue_.size() >= kLongestQueue) {
    closed_ = true;
    entry = [now = Clock::now()](TraceFile& file) {
      file.cut(now, "events came faster than they could be written");
    };
  }
  queue_.push_back(std::move(entry));
  if (queue_.size() == 1) wake_.notify_one();
}

void TraceWriter::finish() {
  join();
  if (error_) std::rethrow_exception(error_);
  file_.end_all(Clock::now());
  file_.flush();
}

void TraceWriter::join() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void TraceWriter::run() {
  pthread_setname_np(pthread_self(), "ringfuse-trace");
  std::vector<Entry> entries;
  for (bool last = false; !last; entries.clear()) {
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
      last = wake_.wait_for(lock, kFlushDelay, [&] { return stopping_; });
      entries.swap(queue_);
    }
    if (!error_) write(entries);
  }
}

void TraceWriter::write(const std::vector<Entry>& entries) {
  try {
    for (const Entry& entry : entries) {
      if (!file_.is_cut()) entry(file_);
    }
    file_.flush();
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  if (error_ || file_.is_cut()) closed_ = true;
}

}  // namespace timeline

#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "timeline/trace_file.h"

namespace timeline {

// Formats and writes events on a thread of its own, within 20 ms of their posting. The thread
// sleeps while nothing is posted.
class TraceWriter {
 public:
  using Entry = std::function<void(TraceFile&)>;

  // The file is the writer's alone until `finish` returns.
  explicit TraceWriter(TraceFile& file);
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;
  ~TraceWriter() { join(); }

  // From any thread. Entries run in order.
  void post(Entry entry);

  // Writes what remains, ends the open spans, and throws if any write failed.
  void finish();

 private:
  void run();
  void write(const std::vector<Entry>& entries);
  void join();

  TraceFile& file_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Entry> queue_;
  bool stopping_ = false;
  std::atomic<bool> closed_{false};  // The trace takes no more events.
  std::exception_ptr error_;
  std::thread thread_;
};

}  // namespace timeline

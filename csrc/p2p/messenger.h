#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "p2p/protocol.h"

namespace ringfuse::p2p {

// Runs one set's sends and receives, beside its rounds. As with collectives, a thread that waits
// does the work. Otherwise a thread of its own does, which starts when that is first needed.
class Messenger {
 public:
  Messenger(const GroupContext& group, const HostGroup& host, const Health& health,
            GpuExecutor& gpu, Protocol::Complete complete);
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  ~Messenger() { close("its communicator has ended"); }

  void post(const OperationPtr& operation);
  // These return whether the operation is done.
  bool post_and_wait(const OperationPtr& operation, TimePoint deadline);
  bool wait(const Operation& operation, TimePoint deadline);
  bool poll(const Operation& operation);

  // After a change to the set's health. It takes no lock.
  void hear_news();
  // Lets the small messages that count as sent leave, and fails the rest.
  void close(const std::string& cause);
  void set_timeout(Duration timeout);

 private:
  using Lock = std::unique_lock<std::mutex>;

  template <class Done>
  bool wait_until(Lock& lock, Done done, TimePoint deadline);
  void pass_on();
  void run_progress_thread();

  std::mutex mutex_;
  Protocol protocol_;
  Inbox& inbox_;
  const bool may_use_thread_;
  std::atomic<int> sleepers_{0};
  Waiter waiter_;  // The poller's: one of the waiting threads.
  std::condition_variable changed_;
  std::uint64_t changes_ = 0;
  int waiters_ = 0;
  bool has_poller_ = false;
  bool closed_ = false;
  std::thread progress_thread_;
};

}  // namespace ringfuse::p2p

#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/os/file_descriptor.h"
#include "shm/doorbell.h"

namespace ringfuse {

// Rings when any of the sockets gets bytes, or room for more. A rank sleeps on a futex, which the
// other ranks of its host can wake, and no system call waits for both. So a thread waits for the
// sockets, while anyone sleeps.
class SocketAlarm final : public Alarm {
 public:
  explicit SocketAlarm(const std::map<int, FileDescriptor>& sockets);
  ~SocketAlarm() override;

  // For a thread that has moved bytes, which may be what another sleeps for.
  void ring();

 private:
  void add(Doorbell& bell) override;
  void remove(Doorbell& bell) noexcept override;
  void watch();

  FileDescriptor epoll_;
  FileDescriptor stop_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Doorbell*> bells_;
  std::atomic<bool> is_set_{false};
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ringfuse

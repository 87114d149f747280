#include "transport/socket_alarm.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "core/os/thread.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {

SocketAlarm::SocketAlarm(const std::map<int, FileDescriptor>& sockets)
    : epoll_(epoll_create1(EPOLL_CLOEXEC)), stop_(eventfd(0, EFD_CLOEXEC)) {
  if (!epoll_ || !stop_) throw Error(with_errno("cannot watch the ranks' sockets"));
  const auto watch_for = [&](const FileDescriptor& descriptor, std::uint32_t events) {
    epoll_event event{.events = events, .data = {}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor.get(), &event) != 0) {
      throw Error(with_errno("cannot watch the ranks' sockets"));
    }
  };
  watch_for(stop_, EPOLLIN);
  // By edge, since bytes that nobody has asked for stay unread.
  for (const auto& [peer, socket] : sockets) watch_for(socket, EPOLLIN | EPOLLOUT | EPOLLET);
  thread_ = start_thread("ringfuse-tcp", [this] { watch(); });
}

SocketAlarm::~SocketAlarm() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void SocketAlarm::ring() {
  if (!is_set_) return;
  const std::lock_guard lock(mutex_);
  for (Doorbell* bell : bells_) bell->ring();
}

void SocketAlarm::add(Doorbell& bell) {
  {
    const std::lock_guard lock(mutex_);
    bells_.push_back(&bell);
    is_set_ = true;
  }
  changed_.notify_one();
}

void SocketAlarm::remove(Doorbell& bell) noexcept {
  const std::lock_guard lock(mutex_);
  bells_.erase(std::ranges::find(bells_, &bell));
  is_set_ = !bells_.empty();
}

void SocketAlarm::watch() {
  std::array<epoll_event, 64> events{};
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || is_set_; });
    if (stopping_) return;
    lock.unlock();
    epoll_wait(epoll_.get(), events.data(), events.size(), -1);
    ring();
    lock.lock();
  }
}

}  // namespace ringfuse

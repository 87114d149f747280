#include "control/control_thread.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>

#include "core/os/thread.h"
#include "core/text.h"
#include "net/socket.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

bool change(const FileDescriptor& epoll, int how, int socket, std::uint32_t events = EPOLLIN) {
  epoll_event event{events, {.fd = socket}};
  return epoll_ctl(epoll.get(), how, socket, &event) == 0;
}

}  // namespace

void ControlThread::add(Client& client, std::span<const int> sockets) try {
  const std::scoped_lock lock(starting_, mutex_);
  if (!thread_.joinable()) start();
  for (const int socket : sockets) {
    if (!change(epoll_, EPOLL_CTL_ADD, socket)) throw Error(with_errno("cannot watch a socket"));
    sockets_[socket] = &client;
  }
  clients_.insert(&client);
} catch (const Error&) {
  remove(client);
  throw;
}

void ControlThread::start() {
  epoll_ = FileDescriptor(epoll_create1(EPOLL_CLOEXEC));
  stop_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (!epoll_ || !stop_ || !change(epoll_, EPOLL_CTL_ADD, stop_.get())) {
    throw Error(with_errno("cannot watch the links to the other ranks"));
  }
  thread_ = start_thread("ringfuse-ctl", [this] { run(); });
}

void ControlThread::remove(Client& client) {
  const std::lock_guard starting(starting_);
  Lock lock(mutex_);
  clients_.erase(&client);
  std::erase_if(sockets_, [&](const auto& entry) {
    if (entry.second == &client) change(epoll_, EPOLL_CTL_DEL, entry.first);
    return entry.second == &client;
  });
  returned_.wait(lock, [&] { return called_ != &client; });
  if (!clients_.empty() || !thread_.joinable()) return;
  lock.unlock();
  eventfd_write(stop_.get(), 1);
  thread_.join();
  epoll_ = FileDescriptor();
  stop_ = FileDescriptor();
}

// It fails, harmlessly, for a socket that has ended.
void ControlThread::await_room(int socket, bool awaited) {
  change(epoll_, EPOLL_CTL_MOD, socket, awaited ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

void ControlThread::run() {
  const Duration interval = heartbeat_timeout_ / kBeatsPerTimeout;
  TimePoint next_beat = interval > Duration() ? Clock::now() + interval : kNever;
  std::array<epoll_event, 64> events{};
  while (true) {
    wait_for_socket(epoll_, POLLIN, next_beat);
    const int count = epoll_wait(epoll_.get(), events.data(), int(events.size()), 0);
    Lock lock(mutex_);
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      if (event.data.fd == stop_.get()) return;
      serve(lock, event.data.fd, event.events != EPOLLOUT);
    }
    if (Clock::now() < next_beat) continue;
    beat(lock);
    next_beat = Clock::now() + interval;
  }
}

template <class Call>
void ControlThread::call(Lock& lock, Client& client, Call call) {
  called_ = &client;
  lock.unlock();
  call();
  lock.lock();
  called_ = nullptr;
  returned_.notify_all();
}

void ControlThread::serve(Lock& lock, int socket, bool readable) {
  const auto found = sockets_.find(socket);
  if (found == sockets_.end()) return;  // Its client has just left.
  Client& client = *found->second;
  bool goes_on = true;
  call(lock, client, [&] { goes_on = client.serve(socket, readable); });
  if (!goes_on && sockets_.erase(socket) > 0) change(epoll_, EPOLL_CTL_DEL, socket);
}

// Clients may come and go during a call, so no iterator is kept over one.
void ControlThread::beat(Lock& lock) {
  for (auto next = clients_.begin(); next != clients_.end();) {
    Client* client = *next;
    call(lock, *client, [&] { client->beat(); });
    next = clients_.upper_bound(client);
  }
}

}  // namespace ringfuse

#include "p2p/messenger.h"

#include <algorithm>

#include "core/os/thread.h"
#include "ringfuse/errors.h"

namespace ringfuse::p2p {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestLinger = 30s;

}  // namespace

Messenger::Messenger(const GroupContext& group, const HostGroup& host, const Health& health,
                     GpuExecutor& gpu, Protocol::Complete complete)
    : protocol_(group, host, health, gpu, std::move(complete)),
      inbox_(protocol_.links().inbox()),
      may_use_thread_(group.topology.host_count() == 1 ||
                      group.transport->allows_background_thread()),
      waiter_(health, inbox_.wait_slot, sleepers_, group.crowded()) {
  waiter_.listen_to(group.transport->alarm());
}

void Messenger::post(const OperationPtr& operation) {
  const Lock lock(mutex_);
  protocol_.post(operation);
  protocol_.advance();
  pass_on();
}

bool Messenger::post_and_wait(const OperationPtr& operation, TimePoint deadline) {
  Lock lock(mutex_);
  protocol_.post(operation);
  return wait_until(
      lock, [&] { return operation->done.load(); }, deadline);
}

bool Messenger::wait(const Operation& operation, TimePoint deadline) {
  if (operation.done) return true;
  Lock lock(mutex_);
  return wait_until(
      lock, [&] { return operation.done.load(); }, deadline);
}

bool Messenger::poll(const Operation& operation) {
  if (operation.done) return true;
  const Lock lock(mutex_);
  protocol_.advance();
  pass_on();
  return operation.done;
}

template <class Done>
bool Messenger::wait_until(Lock& lock, Done done, TimePoint deadline) {
  ++waiters_;
  protocol_.advance();
  pass_on();
  while (!done() && Clock::now() < deadline) {
    if (has_poller_) {
      changed_.wait_until(lock, deadline);
      continue;
    }
    has_poller_ = true;
    if (protocol_.links().woke_peer()) waiter_.note_woken_peer();
    const Awaited awaited{.network = protocol_.links().uses_network(),
                          .polls = protocol_.gets_no_signal(),
                          .deadline = deadline};
    const std::uint64_t seen = changes_;
    lock.unlock();
    // A failure closes the protocol, which is a change, so this does not throw.
    waiter_.until(
        [&] {
          const Lock polling(mutex_);
          return protocol_.advance() || changes_ != seen || done() ||
                 protocol_.links().uses_network() != awaited.network ||
                 protocol_.gets_no_signal() != awaited.polls;
        },
        awaited);
    lock.lock();
    has_poller_ = false;
    if (waiters_ > 1) changed_.notify_all();
  }
  --waiters_;
  pass_on();
  return done();
}

// Tells whoever goes on with the work that it has changed.
void Messenger::pass_on() {
  ++changes_;
  if (inbox_.wait_slot.occupied) inbox_.wait_slot.bell.ring();
  const bool unattended = waiters_ == 0 && protocol_.has_work() && may_use_thread_ && !closed_;
  if (inbox_.unattended != unattended) inbox_.unattended = unattended;
  if (!unattended) return;
  if (!progress_thread_.joinable()) {
    progress_thread_ = start_thread("ringfuse-p2p", [this] { run_progress_thread(); });
  }
  if (protocol_.needs_polling() || !inbox_.is_empty()) inbox_.progress_bell.ring();
}

void Messenger::run_progress_thread() {
  TimePoint last_change = Clock::now();
  Lock lock(mutex_);
  while (!closed_) {
    const std::uint32_t ticket = inbox_.progress_bell.ticket();
    const bool moved = inbox_.unattended && protocol_.advance();
    if (moved) pass_on();
    const bool polls = inbox_.unattended && protocol_.needs_polling();
    lock.unlock();
    if (moved || !polls) last_change = Clock::now();
    if (polls && !moved) {
      inbox_.progress_bell.sleep(ticket, poll_interval(Clock::now() - last_change));
    } else if (!moved) {
      inbox_.progress_bell.sleep(ticket);
      last_change = Clock::now();
    }
    lock.lock();
  }
}

void Messenger::set_timeout(Duration timeout) {
  const Lock lock(mutex_);
  protocol_.set_timeout(timeout);
}

void Messenger::hear_news() {
  inbox_.wait_slot.bell.ring();
  inbox_.progress_bell.ring();
}

void Messenger::close(const std::string& cause) {
  Lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  if (protocol_.owes_peers()) {
    wait_until(
        lock, [&] { return !protocol_.owes_peers(); }, Clock::now() + kLongestLinger);
  }
  protocol_.close(cause);
  pass_on();
  changed_.notify_all();
  lock.unlock();
  inbox_.progress_bell.ring();
  if (progress_thread_.joinable()) progress_thread_.join();
}

}  // namespace ringfuse::p2p

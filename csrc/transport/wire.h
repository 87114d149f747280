#pragma once

#include <coroutine>
#include <span>
#include <utility>
#include <vector>

#include "transport/transport.h"

namespace ringfuse {

// Some of the job's ranks, in the order that an algorithm numbers them.
struct Team {
  std::vector<int> ranks;
  int index = -1;  // This rank's place, or -1 if it is not a member.

  [[nodiscard]] int size() const { return int(ranks.size()); }
  [[nodiscard]] bool includes_me() const { return index >= 0; }
};

struct Traffic {
  std::size_t sent = 0;
  std::size_t received = 0;

  void operator+=(const Traffic& more) {
    sent += more.sent;
    received += more.received;
  }
};

// The open messages of one algorithm, on one tag. Peers are places in the team, and wrap around.
class Wire {
 public:
  Wire(Transport& transport, const Team& team, int tag)
      : transport_(transport), team_(team), tag_(tag) {}
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  ~Wire() { cancel(); }

  [[nodiscard]] int index() const { return team_.index; }
  [[nodiscard]] int size() const { return team_.size(); }
  [[nodiscard]] int wrap(int place) const { return (place % size() + size()) % size(); }
  [[nodiscard]] Traffic traffic() const { return traffic_; }

  void send(int peer, std::span<const std::byte> message) {
    traffic_.sent += message.size();
    if (!message.empty()) open_.push_back(transport_.send(rank_of(peer), tag_, message));
  }
  void receive(int peer, std::span<std::byte> message) {
    traffic_.received += message.size();
    if (!message.empty()) open_.push_back(transport_.receive(rank_of(peer), tag_, message));
  }
  bool probe(int peer) { return transport_.probe(rank_of(peer), tag_); }

  // Whether every message has gone or come.
  bool all_complete() {
    while (!open_.empty() && transport_.test(open_.back())) open_.pop_back();
    return open_.empty();
  }

  void cancel() noexcept {
    for (const Transport::Request request : open_) transport_.cancel(request);
    open_.clear();
  }

 private:
  [[nodiscard]] int rank_of(int peer) const { return team_.ranks[wrap(peer)]; }

  Transport& transport_;
  const Team& team_;
  int tag_;
  std::vector<Transport::Request> open_;
  Traffic traffic_;
};

// A network algorithm as a coroutine. It posts messages on its wire and says `co_await WaitAll()`,
// so it reads as straight-line code, and one thread keeps many under way.
class ChunkTask {
 public:
  // NOLINTBEGIN(readability-*): the language dictates these names and signatures
  struct promise_type {
    ChunkTask get_return_object() { return ChunkTask(Coroutine::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
  };
  // NOLINTEND(readability-*)

  ChunkTask() = default;  // Nothing to do.
  ChunkTask(ChunkTask&& other) noexcept : coroutine_(std::exchange(other.coroutine_, {})) {}
  ChunkTask& operator=(ChunkTask&& other) noexcept {
    std::swap(coroutine_, other.coroutine_);
    return *this;
  }
  ~ChunkTask() {
    if (coroutine_) coroutine_.destroy();
  }

  [[nodiscard]] bool done() const { return !coroutine_ || coroutine_.done(); }

  // Runs as far as the wire allows. Returns whether it moved at all.
  bool advance(Wire& wire) {
    bool moved = false;
    for (; !done() && wire.all_complete(); moved = true) coroutine_.resume();
    return moved;
  }

 private:
  using Coroutine = std::coroutine_handle<promise_type>;
  explicit ChunkTask(Coroutine coroutine) : coroutine_(coroutine) {}

  Coroutine coroutine_;
};

using WaitAll = std::suspend_always;

}  // namespace ringfuse

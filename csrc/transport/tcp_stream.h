#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/clock.h"

// Tagged messages as a stream of bytes, each after a header. Nothing here knows of sockets.
namespace ringfuse::tcp {

struct Header {
  std::uint32_t sequence;  // Counts a stream's messages, so that a loss of step is noticed.
  std::int32_t tag;
  std::int32_t size;
};

// One send or receive.
struct Transfer {
  int peer;
  int tag;
  std::span<std::byte> message;
  bool done = false;
  std::string error{};
  TimePoint gives_up = kNever;  // Set once its peer has gone.
};

// Turns sends into bytes.
class Outbox {
 public:
  void post(Transfer& send) { queue_.push_back(&send); }
  // What has begun to go is finished from a copy, to keep the stream in step.
  void cancel(Transfer& send);

  [[nodiscard]] bool empty() const { return queue_.empty(); }
  // The next bytes: the rest of a header, and of its message. Not when empty.
  std::pair<std::span<const std::byte>, std::span<const std::byte>> next();
  void advance(std::size_t bytes);

 private:
  std::deque<Transfer*> queue_;
  Header header_{};
  std::size_t sent_ = 0;  // Of the first in the queue, header included.
  Transfer stand_in_{};
  std::vector<std::byte> copy_;
};

// Turns bytes into finished receives. A message goes straight to its receive's buffer, or is held
// until there is one. Memory grows with the bytes that came, never with what a header claims.
class Inbox {
 public:
  void post(Transfer& receive);
  // The message, if it has begun to come, goes to the next receive instead.
  void cancel(Transfer& receive);

  [[nodiscard]] bool awaits_any() const { return !posted_.empty(); }
  [[nodiscard]] bool holds(int tag) const { return held_.contains(tag); }
  // The size of the message that is coming, if no receive has asked for it.
  [[nodiscard]] std::size_t unexpected_bytes() const {
    return in_message() && target_ == nullptr ? std::size_t(header_.size) : 0;
  }
  // The stream is not one of ours. Nothing more is taken from it.
  [[nodiscard]] bool corrupt() const { return corrupt_; }

  // Where the next bytes belong, never empty; and the news that so many have been put there.
  std::span<std::byte> space();
  void advance(std::size_t bytes);
  // Both steps, for bytes that lie elsewhere.
  void feed(std::span<const std::byte> bytes);
  // A whole message that bypassed the stream.
  void deliver(int tag, std::vector<std::byte> message);

 private:
  [[nodiscard]] bool in_message() const { return header_bytes_ == sizeof header_; }
  Transfer* first_posted(int tag);
  void find_target();
  void finish_message();

  // Equal keys keep their order.
  std::multimap<int, Transfer*> posted_;
  std::multimap<int, std::vector<std::byte>> held_;

  Header header_{};
  std::size_t header_bytes_ = 0;
  std::size_t message_bytes_ = 0;
  Transfer* target_ = nullptr;
  std::vector<std::byte> untargeted_;
  std::uint32_t sequence_ = 0;
  bool corrupt_ = false;
};

}  // namespace ringfuse::tcp

#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string_view>

namespace ringfuse {

class Alarm;

// Moves messages between two ranks without blocking. Messages from one rank with one tag arrive in
// order. Each is under 2 GiB, and may be shorter than the buffer that receives it. Thread-safe.
class Transport {
 public:
  using Request = std::uintptr_t;

  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // What carries the job's messages: "mpi", "tcp", or "none" within one process.
  [[nodiscard]] virtual std::string_view name() const { return "none"; }

  [[nodiscard]] virtual int largest_tag() const { return std::numeric_limits<int>::max(); }

  virtual Request send(int peer, int tag, std::span<const std::byte> message) = 0;
  virtual Request receive(int peer, int tag, std::span<std::byte> message) = 0;
  // A request is spent once `test` has returned true, or once it is cancelled.
  virtual bool test(Request request) = 0;
  virtual void cancel(Request request) noexcept = 0;
  // Whether a message waits that no receive has asked for.
  virtual bool probe(int peer, int tag) = 0;

  // Whether a long message is known to cost less than its bytes do in short ones.
  [[nodiscard]] virtual bool favors_long_messages() const { return false; }

  // What wakes a thread that waits for a message. With none, that thread has to poll.
  [[nodiscard]] virtual Alarm* alarm() { return nullptr; }

  // Whether a thread of ours may use the transport while the program's threads run.
  [[nodiscard]] virtual bool allows_background_thread() const { return true; }
  // Whether a cancelled request may still touch its buffer.
  [[nodiscard]] virtual bool holds_buffers() const { return false; }
  // Says that the job has failed, so nothing may wait for the other ranks again.
  virtual void note_failure() noexcept {}
};

// Every tag in use. Each subset of the ranks has `kTagsPerSet` of its own.
inline constexpr int kSetupTag = 0;
inline constexpr int kTimelineTag = 1;
inline constexpr int kRoundTag = 2;
inline constexpr int kLeaveTag = 3;
inline constexpr int kSubsetTag = 4;
inline constexpr int kFirstLaneTag = 5;
inline constexpr int kPointToPointTag = 63;
inline constexpr int kTagsPerSet = 64;

}  // namespace ringfuse

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/range.h"
#include "ops/operation.h"

namespace ringfuse::p2p {

// A small message is one `kEager`. Any other is a `kOffer`, which waits for its receive. The answer
// is `kRefuse`, `kTaken` or `kAccept`, or on GPUs the last three steps.
enum class Step : std::uint8_t {
  kEager,
  kOffer,
  kRefuse,     // It does not fit the receive, which this describes.
  kTaken,      // The receiver has read the sender's memory.
  kAccept,     // The receiver asks for `kData`.
  kData,       // The next elements.
  kHasTurn,    // The receiver holds its launch turn.
  kLacksTurn,  // The sender cannot get its own, so the receiver tries again.
  kLaunch,     // It has it too. The payload names a new NCCL communicator, if they need one.
};

// What comes before a frame's payload.
struct Envelope {
  Step step{};
  bool is_dense = false;
  bool has_odd_turn = false;
  bool counts_bytes = false;
  std::uint32_t payload_bytes = 0;
  std::int32_t gpu = kHost;
  std::int32_t tag = 0;
  std::uint64_t id = 0;  // The sender's number for the message.
  std::uint64_t count = 0;
  const std::byte* address = nullptr;  // Of a dense tensor, in the sender's process.
  std::array<char, 24> dtype{};        // Its name.
};

// Frames that wait to go. A long payload is cut into several, each with the same envelope.
struct Outgoing {
  Envelope envelope;
  const TensorView* payload = nullptr;
  OperationPtr operation{};  // To be told when the payload is no longer needed.
  std::size_t sent = 0;      // In elements.
};

// Hears of frames. Peers are ranks of the set.
class Listener {
 public:
  virtual ~Listener() = default;
  // Where the payload should go, or null if it has no dense place.
  virtual std::byte* place_for(int peer, const Envelope& envelope) = 0;
  virtual void on_frame(int peer, const Envelope& envelope, std::span<const std::byte> payload) = 0;
  virtual void on_sent(Step step, const OperationPtr& operation) = 0;
};

}  // namespace ringfuse::p2p

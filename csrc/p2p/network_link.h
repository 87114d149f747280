#pragma once

#include <list>
#include <optional>
#include <vector>

#include "p2p/frame.h"
#include "transport/wire.h"

namespace ringfuse::p2p {

// Frames to and from one rank of another host. A long payload is a message of its own, and goes
// straight from one dense tensor to the other.
class NetworkLink {
 public:
  static constexpr std::size_t kPayloadBytes = std::size_t{1} << 20;

  NetworkLink(Transport& transport, int peer);

  [[nodiscard]] bool has_room() const;
  [[nodiscard]] bool is_sending() const { return !sending_.empty(); }
  // `elements` are of the payload. A `kEager`'s are copied, and no `on_sent` comes for it.
  void write(const Outgoing& frame, Range elements, bool is_last);
  // Returns whether anything has gone or come.
  bool advance(Listener& listener);
  // It is of no use afterwards.
  void cancel() noexcept;

 private:
  struct Header {
    Envelope envelope;
    std::array<std::byte, 64> short_payload;
  };

  struct Sending {
    Header header{};
    std::vector<std::byte> copy;
    OperationPtr operation;
    std::optional<Wire> wire;
  };

  bool receive(Listener& listener);

  Transport& transport_;
  Team peer_;
  std::list<Sending> sending_;
  Header incoming_{};
  std::span<std::byte> incoming_payload_;  // Empty while the header is awaited.
  std::vector<std::byte> spare_;
  Wire incoming_wire_;
  bool is_listening_ = false;
};

}  // namespace ringfuse::p2p

#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/clock.h"
#include "core/os/file_descriptor.h"

namespace ringfuse {

// Whole messages over a socket. It buffers in both directions, so that a peer that is frozen
// holds up no other. One thread may send while another receives.
class Link {
 public:
  explicit Link(FileDescriptor socket) : socket_(std::move(socket)) {}

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  [[nodiscard]] std::size_t unsent_bytes() const { return outbox_.size(); }

  // What the socket does not take at once waits for `flush`.
  void send(std::string_view message);
  void flush();
  void drain(TimePoint deadline);

  // Appends the messages that have arrived. Returns false if no more can.
  bool receive(std::vector<std::string>& messages);

 private:
  FileDescriptor socket_;
  std::string outbox_;
  std::string inbox_;
};

}  // namespace ringfuse

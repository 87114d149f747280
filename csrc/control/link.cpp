#include "control/link.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "core/bytes.h"
#include "net/socket.h"

namespace ringfuse {

void Link::send(std::string_view message) {
  append_record(outbox_, message.size());
  outbox_ += message;
  flush();
}

void Link::flush() {
  if (outbox_.empty()) return;
  const auto sent = TEMP_FAILURE_RETRY(
      ::send(socket_.get(), outbox_.data(), outbox_.size(), MSG_NOSIGNAL | MSG_DONTWAIT));
  if (sent >= 0) {
    outbox_.erase(0, std::size_t(sent));
  } else if (errno != EAGAIN) {
    outbox_.clear();  // `receive` reports the loss.
  }
}

void Link::drain(TimePoint deadline) {
  while (!outbox_.empty() && wait_for_socket(socket_, POLLOUT, deadline)) flush();
}

bool Link::receive(std::vector<std::string>& messages) {
  std::array<char, 16384> piece{};
  const auto received =
      TEMP_FAILURE_RETRY(recv(socket_.get(), piece.data(), piece.size(), MSG_DONTWAIT));
  if (received <= 0) return received < 0 && errno == EAGAIN;
  inbox_.append(piece.data(), std::size_t(received));
  while (inbox_.size() >= sizeof(std::size_t)) {
    std::string_view rest = inbox_;
    const auto length = take_record<std::size_t>(rest);
    if (rest.size() < length) break;
    messages.emplace_back(rest.substr(0, length));
    inbox_.erase(0, sizeof length + length);
  }
  return true;
}

}  // namespace ringfuse

#include "p2p/network_link.h"

#include "core/bytes.h"
#include "core/strided.h"

namespace ringfuse::p2p {
namespace {

constexpr std::size_t kMostFramesInFlight = 16;

}  // namespace

NetworkLink::NetworkLink(Transport& transport, int peer)
    : transport_(transport), peer_{{peer}}, incoming_wire_(transport, peer_, kPointToPointTag) {}

bool NetworkLink::has_room() const { return sending_.size() < kMostFramesInFlight; }

void NetworkLink::write(const Outgoing& frame, Range elements, bool is_last) {
  Sending& sending = sending_.emplace_back();
  const bool is_eager = frame.envelope.step == Step::kEager;
  if (is_last && !is_eager) sending.operation = frame.operation;
  sending.header.envelope = frame.envelope;
  const std::size_t bytes = frame.envelope.payload_bytes;
  std::span<const std::byte> payload;
  if (bytes <= sending.header.short_payload.size()) {
    if (bytes > 0) copy_from_strided(*frame.payload, elements, sending.header.short_payload.data());
  } else if (is_dense(*frame.payload) && !is_eager) {
    const std::size_t offset = elements.begin * size_of(frame.payload->dtype);
    payload = {static_cast<const std::byte*>(frame.payload->data) + offset, bytes};
  } else {
    sending.copy.resize(bytes);
    copy_from_strided(*frame.payload, elements, sending.copy.data());
    payload = sending.copy;
  }
  Wire& wire = sending.wire.emplace(transport_, peer_, kPointToPointTag);
  wire.send(0, bytes_of(sending.header));
  wire.send(0, payload);
}

bool NetworkLink::advance(Listener& listener) {
  bool moved = false;
  for (; !sending_.empty() && sending_.front().wire->all_complete(); moved = true) {
    const Step step = sending_.front().header.envelope.step;
    const OperationPtr operation = std::move(sending_.front().operation);
    sending_.pop_front();
    if (operation) listener.on_sent(step, operation);
  }
  // Bounded, so that a fast sender cannot keep this thread here.
  for (std::size_t i = 0; i < kMostFramesInFlight && receive(listener); ++i) moved = true;
  return moved;
}

// Returns whether a frame has come.
bool NetworkLink::receive(Listener& listener) {
  if (!std::exchange(is_listening_, true)) incoming_wire_.receive(0, writable_bytes_of(incoming_));
  if (!incoming_wire_.all_complete()) return false;
  const std::size_t bytes = incoming_.envelope.payload_bytes;
  if (bytes <= incoming_.short_payload.size()) {
    incoming_payload_ = std::span(incoming_.short_payload).first(bytes);
  } else if (incoming_payload_.empty()) {
    std::byte* place = listener.place_for(peer_.ranks[0], incoming_.envelope);
    if (place == nullptr) spare_.resize(std::max(spare_.size(), bytes));
    incoming_payload_ = {place != nullptr ? place : spare_.data(), bytes};
    incoming_wire_.receive(0, incoming_payload_);
    if (!incoming_wire_.all_complete()) return false;
  }
  is_listening_ = false;
  listener.on_frame(peer_.ranks[0], incoming_.envelope, std::exchange(incoming_payload_, {}));
  return true;
}

void NetworkLink::cancel() noexcept {
  incoming_wire_.cancel();
  for (Sending& sending : sending_) sending.wire->cancel();
}

}  // namespace ringfuse::p2p

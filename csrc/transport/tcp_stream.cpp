#include "transport/tcp_stream.h"

#include <algorithm>
#include <utility>

#include "core/bytes.h"
#include "core/text.h"

namespace ringfuse::tcp {
namespace {

constexpr std::size_t kGrowth = std::size_t{64} << 10;

void fill(Transfer& receive, std::span<const std::byte> message) {
  if (message.size() <= receive.message.size()) {
    std::copy(message.begin(), message.end(), receive.message.begin());
    receive.done = true;
  } else {
    receive.error = cat("rank ", receive.peer, " sent ", message.size(), " bytes where ",
                        receive.message.size(), " were expected");
  }
}

}  // namespace

void Outbox::cancel(Transfer& send) {
  if (sent_ == 0 || queue_.front() != &send) {
    std::erase(queue_, &send);
    return;
  }
  copy_.assign(send.message.begin(), send.message.end());
  stand_in_ = {send.peer, send.tag, copy_};
  queue_.front() = &stand_in_;
}

std::pair<std::span<const std::byte>, std::span<const std::byte>> Outbox::next() {
  const Transfer& send = *queue_.front();
  header_.tag = send.tag;
  header_.size = std::int32_t(send.message.size());
  const std::size_t of_header = std::min(sent_, sizeof header_);
  return {bytes_of(header_).subspan(of_header), send.message.subspan(sent_ - of_header)};
}

void Outbox::advance(std::size_t bytes) {
  sent_ += bytes;
  if (sent_ < sizeof header_ + queue_.front()->message.size()) return;
  queue_.front()->done = true;
  queue_.pop_front();
  sent_ = 0;
  ++header_.sequence;
  copy_ = std::vector<std::byte>();
}

void Inbox::post(Transfer& receive) {
  if (holds(receive.tag)) {
    fill(receive, held_.extract(held_.lower_bound(receive.tag)).mapped());
  } else {
    posted_.emplace(receive.tag, &receive);
    find_target();
  }
}

void Inbox::cancel(Transfer& receive) {
  const auto [first, last] = posted_.equal_range(receive.tag);
  const auto found =
      std::find_if(first, last, [&](auto entry) { return entry.second == &receive; });
  if (found != last) posted_.erase(found);
  if (target_ != &receive) return;
  const std::span arrived = receive.message.first(message_bytes_);
  untargeted_.assign(arrived.begin(), arrived.end());
  target_ = nullptr;
  find_target();
}

std::span<std::byte> Inbox::space() {
  if (!in_message()) return writable_bytes_of(header_).subspan(header_bytes_);
  if (target_ != nullptr) return target_->message.first(header_.size).subspan(message_bytes_);
  if (untargeted_.size() == message_bytes_) {
    untargeted_.resize(std::min(std::size_t(header_.size), 2 * message_bytes_ + kGrowth));
  }
  return std::span(untargeted_).subspan(message_bytes_);
}

void Inbox::advance(std::size_t bytes) {
  if (corrupt_) return;
  if (in_message()) {
    message_bytes_ += bytes;
  } else {
    header_bytes_ += bytes;
    if (!in_message()) return;
    corrupt_ = header_.sequence != sequence_++ || header_.tag < 0 || header_.size < 0;
    if (corrupt_) {
      header_bytes_ = 0;
      return;
    }
    find_target();
  }
  if (message_bytes_ == std::size_t(header_.size)) finish_message();
}

void Inbox::feed(std::span<const std::byte> bytes) {
  while (!bytes.empty() && !corrupt_) {
    const std::span room = space();
    const std::size_t count = std::min(room.size(), bytes.size());
    std::copy_n(bytes.begin(), count, room.begin());
    advance(count);
    bytes = bytes.subspan(count);
  }
}

void Inbox::deliver(int tag, std::vector<std::byte> message) {
  if (Transfer* receive = first_posted(tag)) {
    posted_.erase(posted_.lower_bound(tag));
    fill(*receive, message);
  } else {
    held_.emplace(tag, std::move(message));
  }
}

Transfer* Inbox::first_posted(int tag) {
  return posted_.contains(tag) ? posted_.lower_bound(tag)->second : nullptr;
}

void Inbox::find_target() {
  if (!in_message() || target_ != nullptr) return;
  Transfer* receive = first_posted(header_.tag);
  if (receive == nullptr || receive->message.size() < std::size_t(header_.size)) return;
  std::copy_n(untargeted_.begin(), message_bytes_, receive->message.begin());
  untargeted_ = std::vector<std::byte>();
  target_ = receive;
}

void Inbox::finish_message() {
  if (target_ != nullptr) {
    posted_.erase(posted_.lower_bound(header_.tag));
    std::exchange(target_, nullptr)->done = true;
  } else {
    deliver(header_.tag, std::exchange(untargeted_, {}));
  }
  header_bytes_ = message_bytes_ = 0;
}

}  // namespace ringfuse::tcp

#include "transport/in_process.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

struct Mailbox;

// A send or a receive. It waits in the receiver's mailbox for its other half.
struct Half {
  Mailbox* mailbox;
  bool is_send;
  int sender;
  int tag;
  std::span<std::byte> message;
  std::atomic<bool> done{false};
};

struct Mailbox {
  std::mutex mutex;
  std::list<Half*> unmatched;

  auto find(bool is_send, int sender, int tag) {
    return std::find_if(unmatched.begin(), unmatched.end(), [&](const Half* half) {
      return half->is_send == is_send && half->sender == sender && half->tag == tag;
    });
  }
};

class InProcessTransport final : public Transport {
 public:
  InProcessTransport(std::shared_ptr<std::vector<Mailbox>> mailboxes, int rank)
      : mailboxes_(std::move(mailboxes)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return int(mailboxes_->size()); }

  Request send(int peer, int tag, std::span<const std::byte> message) override {
    const std::span bytes(const_cast<std::byte*>(message.data()), message.size());
    return post(std::unique_ptr<Half>(new Half{&mailboxes_->at(peer), true, rank_, tag, bytes}));
  }

  Request receive(int peer, int tag, std::span<std::byte> message) override {
    return post(std::unique_ptr<Half>(new Half{&mailboxes_->at(rank_), false, peer, tag, message}));
  }

  bool test(Request request) override {
    if (!half_of(request)->done) return false;
    delete half_of(request);
    return true;
  }

  void cancel(Request request) noexcept override {
    const std::unique_ptr<Half> half(half_of(request));
    const std::lock_guard lock(half->mailbox->mutex);
    half->mailbox->unmatched.remove(half.get());
  }

  bool probe(int peer, int tag) override {
    Mailbox& mailbox = mailboxes_->at(rank_);
    const std::lock_guard lock(mailbox.mutex);
    return mailbox.find(true, peer, tag) != mailbox.unmatched.end();
  }

 private:
  static Half* half_of(Request request) {
    return reinterpret_cast<Half*>(request);  // NOLINT(performance-no-int-to-ptr)
  }

  static Request post(std::unique_ptr<Half> half) {
    Mailbox& mailbox = *half->mailbox;
    const std::lock_guard lock(mailbox.mutex);
    const auto other = mailbox.find(!half->is_send, half->sender, half->tag);
    if (other == mailbox.unmatched.end()) {
      mailbox.unmatched.push_back(half.get());
    } else {
      Half& sent = half->is_send ? *half : **other;
      Half& received = half->is_send ? **other : *half;
      if (sent.message.size() > received.message.size()) {
        throw Error(cat("rank ", sent.sender, " sent ", sent.message.size(), " bytes where ",
                        received.message.size(), " were expected"));
      }
      std::copy(sent.message.begin(), sent.message.end(), received.message.begin());
      mailbox.unmatched.erase(other);
      sent.done = true;
      received.done = true;
    }
    return reinterpret_cast<Request>(half.release());
  }

  std::shared_ptr<std::vector<Mailbox>> mailboxes_;
  int rank_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> make_in_process_transports(int size) {
  const auto mailboxes = std::make_shared<std::vector<Mailbox>>(size);
  std::vector<std::unique_ptr<Transport>> transports;
  transports.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    transports.push_back(std::make_unique<InProcessTransport>(mailboxes, rank));
  }
  return transports;
}

}  // namespace ringfuse

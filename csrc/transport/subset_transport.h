#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "transport/transport.h"

namespace ringfuse {

// One rank's use of `kTagsPerSet` tags, by all the subsets that have had them in turn.
struct TagBlock {
  // Over `ranks`, these add up to the number of messages among them that nobody has received.
  [[nodiscard]] std::int64_t balance_with(std::span<const int> ranks) const {
    std::int64_t sum = 0;
    for (const int rank : ranks) {
      if (const auto found = balances.find(rank); found != balances.end()) sum += found->second;
    }
    return sum;
  }

  std::atomic<bool> in_use{false};
  // For each rank of the whole, the messages sent to it less those received from it.
  std::map<int, std::atomic<std::int64_t>> balances;
};

// Some of a transport's ranks, numbered from 0, on its `index`th block of tags.
class SubsetTransport final : public Transport {
 public:
  SubsetTransport(std::shared_ptr<Transport> whole, std::vector<int> ranks, int index = 0,
                  std::shared_ptr<TagBlock> block = std::make_shared<TagBlock>())
      : whole_(std::move(whole)),
        ranks_(std::move(ranks)),
        rank_(int(std::find(ranks_.begin(), ranks_.end(), whole_->rank()) - ranks_.begin())),
        first_tag_(index * kTagsPerSet),
        block_(std::move(block)) {
    block_->in_use = true;
    for (const int rank : ranks_) balances_.push_back(&block_->balances[rank]);
  }
  SubsetTransport(const SubsetTransport&) = delete;
  SubsetTransport& operator=(const SubsetTransport&) = delete;
  ~SubsetTransport() override { block_->in_use = false; }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return int(ranks_.size()); }

  Request send(int peer, int tag, std::span<const std::byte> message) override {
    ++*balances_[peer];
    return Transfer::open(whole_->send(ranks_[peer], first_tag_ + tag, message), nullptr);
  }
  Request receive(int peer, int tag, std::span<std::byte> message) override {
    return Transfer::open(whole_->receive(ranks_[peer], first_tag_ + tag, message),
                          balances_[peer]);
  }
  bool test(Request request) override {
    if (!whole_->test(Transfer::of(request)->request)) return false;
    const std::unique_ptr<Transfer> done(Transfer::of(request));
    if (done->source != nullptr) --*done->source;
    return true;
  }
  void cancel(Request request) noexcept override {
    whole_->cancel(std::unique_ptr<Transfer>(Transfer::of(request))->request);
  }
  bool probe(int peer, int tag) override { return whole_->probe(ranks_[peer], first_tag_ + tag); }

  [[nodiscard]] bool favors_long_messages() const override {
    return whole_->favors_long_messages();
  }
  [[nodiscard]] Alarm* alarm() override { return whole_->alarm(); }
  [[nodiscard]] bool allows_background_thread() const override {
    return whole_->allows_background_thread();
  }
  [[nodiscard]] bool holds_buffers() const override { return whole_->holds_buffers(); }
  void note_failure() noexcept override { whole_->note_failure(); }

 private:
  struct Transfer {
    static Request open(Request request, std::atomic<std::int64_t>* source) {
      return reinterpret_cast<Request>(new Transfer{request, source});
    }
    static Transfer* of(Request request) { return std::bit_cast<Transfer*>(request); }

    Request request;
    std::atomic<std::int64_t>* source;  // The sender's balance, or null for a send.
  };

  std::shared_ptr<Transport> whole_;
  std::vector<int> ranks_;
  int rank_;
  int first_tag_;
  std::shared_ptr<TagBlock> block_;
  std::vector<std::atomic<std::int64_t>*> balances_;  // By peer.
};

}  // namespace ringfuse

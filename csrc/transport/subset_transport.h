#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "transport/transport.h"

namespace ringfuse {

// Some of a transport's ranks, numbered from 0, on the tags of set number `set`.
class SubsetTransport final : public Transport {
 public:
  SubsetTransport(std::shared_ptr<Transport> whole, std::vector<int> ranks, int set)
      : whole_(std::move(whole)),
        ranks_(std::move(ranks)),
        rank_(int(std::find(ranks_.begin(), ranks_.end(), whole_->rank()) - ranks_.begin())),
        first_tag_(set * kTagsPerSet) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return int(ranks_.size()); }

  Request send(int peer, int tag, std::span<const std::byte> message) override {
    return whole_->send(ranks_[peer], first_tag_ + tag, message);
  }
  Request receive(int peer, int tag, std::span<std::byte> message) override {
    return whole_->receive(ranks_[peer], first_tag_ + tag, message);
  }
  bool test(Request request) override { return whole_->test(request); }
  void cancel(Request request) noexcept override { whole_->cancel(request); }
  bool probe(int peer, int tag) override { return whole_->probe(ranks_[peer], first_tag_ + tag); }

  [[nodiscard]] Alarm* alarm() override { return whole_->alarm(); }
  [[nodiscard]] bool allows_background_thread() const override {
    return whole_->allows_background_thread();
  }
  [[nodiscard]] bool holds_buffers() const override { return whole_->holds_buffers(); }
  void note_failure() noexcept override { whole_->note_failure(); }

 private:
  std::shared_ptr<Transport> whole_;
  std::vector<int> ranks_;
  int rank_;
  int first_tag_;
};

}  // namespace ringfuse

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "transport/transport.h"

namespace ringfuse::bench {

// Counts what one rank sends.
class CountingTransport final : public Transport {
 public:
  explicit CountingTransport(std::shared_ptr<Transport> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  Request send(int peer, int tag, std::span<const std::byte> message) override {
    ++(tag == kRoundTag ? agreement_messages : data_messages);
    bytes += std::ssize(message);
    return inner_->send(peer, tag, message);
  }
  Request receive(int peer, int tag, std::span<std::byte> message) override {
    return inner_->receive(peer, tag, message);
  }
  bool test(Request request) override { return inner_->test(request); }
  void cancel(Request request) noexcept override { inner_->cancel(request); }
  bool probe(int peer, int tag) override { return inner_->probe(peer, tag); }

  std::atomic<std::int64_t> agreement_messages{0};
  std::atomic<std::int64_t> data_messages{0};
  std::atomic<std::int64_t> bytes{0};

 private:
  std::shared_ptr<Transport> inner_;
};

}  // namespace ringfuse::bench

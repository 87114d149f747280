#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "bootstrap/group_context.h"
#include "transport/transport.h"

namespace ringfuse::test {

class HookedTransport final : public Transport {
 public:
  explicit HookedTransport(std::shared_ptr<Transport> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  Request send(int peer, int tag, std::span<const std::byte> message) override {
    if (before_send) before_send(tag);
    return inner_->send(peer, tag, message);
  }
  Request receive(int peer, int tag, std::span<std::byte> message) override {
    return inner_->receive(peer, tag, message);
  }
  bool test(Request request) override { return !stands_still && inner_->test(request); }
  void cancel(Request request) noexcept override { inner_->cancel(request); }
  bool probe(int peer, int tag) override { return inner_->probe(peer, tag); }
  [[nodiscard]] bool allows_background_thread() const override { return !has_one_thread; }
  [[nodiscard]] bool favors_long_messages() const override { return likes_long_messages; }

  std::function<void(int tag)> before_send;
  std::atomic<bool> stands_still{false};  // No request is seen to end.
  bool has_one_thread = false;
  bool likes_long_messages = false;

 private:
  std::shared_ptr<Transport> inner_;
};

// For `Job::before_start`. The result lasts as long as the rank's communicator.
inline HookedTransport& hook_transport(GroupContext& group) {
  const auto hooked = std::make_shared<HookedTransport>(group.transport);
  group.transport = hooked;
  return *hooked;
}

}  // namespace ringfuse::test

#pragma once

#include <functional>
#include <list>
#include <map>
#include <string_view>
#include <vector>

#include "p2p/gpu_handshake.h"
#include "p2p/links.h"

namespace ringfuse::p2p {

// Pairs sends with receives, checks them, and moves their bytes. A receive takes the earliest
// message of its source and tag. One thread uses it at a time, and only a launch on a GPU blocks.
class Protocol final : private Listener {
 public:
  // It gets each operation that has ended, and the way that its bytes went.
  using Complete = std::function<void(const OperationPtr&, std::string_view)>;

  Protocol(const GroupContext& group, const HostGroup& host, const Health& health, GpuExecutor& gpu,
           Complete complete);

  [[nodiscard]] Links& links() { return links_; }
  [[nodiscard]] bool has_work() const { return !open_.empty() || links_.is_sending(); }
  // Whether a peer relies on something that this rank has yet to do, though no operation waits.
  [[nodiscard]] bool owes_peers() const { return links_.is_sending() || gpus_.is_committed(); }
  [[nodiscard]] bool needs_polling() const { return links_.uses_network() || gets_no_signal(); }
  // Whether it waits for something that not even the transport's alarm tells of.
  [[nodiscard]] bool gets_no_signal() const {
    return links_.waits_for_room() || gpus_.is_busy() || !health_.whole();
  }

  void post(const OperationPtr& operation);
  // Returns whether anything has changed.
  bool advance();
  // Fails all that is open, and all that comes later.
  void close(const std::string& cause);
  void set_timeout(Duration timeout) { timeout_ = timeout; }

 private:
  struct Message {
    int source;
    Envelope envelope;
    std::vector<std::byte> payload;
  };
  struct Arriving {
    OperationPtr receive;
    std::size_t received = 0;  // In elements.
  };

  std::byte* place_for(int peer, const Envelope& envelope) override;
  void on_frame(int peer, const Envelope& envelope, std::span<const std::byte> payload) override;
  void on_sent(Step step, const OperationPtr& operation) override;

  void post_send(const OperationPtr& send);
  void post_receive(const OperationPtr& receive);
  void match(const OperationPtr& receive, int source, const Envelope& sent,
             std::span<const std::byte> payload);
  void take_data(int source, std::uint64_t id, std::span<const std::byte> payload);
  void take_answer(int peer, const Envelope& answer);
  void finish_mismatched(const OperationPtr& operation, const Envelope& sent,
                         const Envelope& wanted);
  void finish(const OperationPtr& operation, std::string_view route);
  void fail(const std::function<bool(const Operation&)>& is_lost, const std::string& cause);
  bool fail_if_peers_are_gone(bool moved);

  const GroupContext& group_;
  const Health& health_;
  Complete complete_;
  Links links_;
  GpuHandshake gpus_;
  std::list<OperationPtr> open_;
  std::list<OperationPtr> posted_;  // Receives that have no message yet.
  std::list<Message> unexpected_;
  std::map<std::uint64_t, OperationPtr> offered_;
  std::map<std::pair<int, std::uint64_t>, Arriving> arriving_;
  std::uint64_t last_id_ = 0;
  Duration timeout_{};
  TimePoint stands_still_since_ = kNever;  // Only once a rank has left.
  std::string ending_;
};

}  // namespace ringfuse::p2p

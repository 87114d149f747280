#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "cuda/launch_turn.h"
#include "exec/gpu/gpu_executor.h"
#include "p2p/links.h"

namespace ringfuse::p2p {

// Gives a matched send and receive on GPUs their place in the order of NCCL's launches. As in a
// subset's vote, both ranks must hold their `LaunchTurn` at once.
class GpuHandshake {
 public:
  using Finish = std::function<void(const OperationPtr&)>;

  GpuHandshake(const GroupContext& group, const Health& health, GpuExecutor& executor, Links& links,
               Finish finish);

  [[nodiscard]] bool is_busy() const { return !matches_.empty(); }
  // Whether a peer may launch, and so wait for this rank in NCCL.
  [[nodiscard]] bool is_committed() const { return committed_ != nullptr; }

  // The receiver's side. `sent` and `own` describe the two tensors.
  void add_receive(const OperationPtr& receive, const Envelope& sent, const Envelope& own);
  bool advance();
  void take_verdict(int peer, const Envelope& verdict, std::span<const std::byte> comm_id);

  // The sender's side. Returns whether it has its turn too. `launch_send` must then follow, once
  // the answer has left.
  bool answer_turn(const OperationPtr& send, const Envelope& receiver);
  void launch_send() { launch(); }

  void forget(const std::function<bool(const Operation&)>& is_lost);

 private:
  struct Match {
    OperationPtr operation;
    Envelope peers{};
    Envelope own{};
    std::optional<cuda::LaunchTurn::Claim> claim{};
    TimePoint next_try{};
  };

  Match& add(const OperationPtr& operation);
  void launch();

  const GroupContext& group_;
  const Health& health_;
  GpuExecutor& executor_;
  Links& links_;
  Finish finish_;
  std::list<Match> matches_;
  Match* committed_ = nullptr;  // It holds the turn, and has said so.
  cuda::CommId comm_id_{};
  TensorView comm_id_view_ = TensorView::of(comm_id_.data(), comm_id_.size());
};

}  // namespace ringfuse::p2p

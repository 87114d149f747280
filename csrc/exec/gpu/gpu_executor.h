#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "collectives/context.h"
#include "core/settings.h"
#include "cuda/gpus.h"
#include "exec/gpu/gpu_slots.h"
#include "exec/gpu/gpu_transfer.h"
#include "negotiation/rounds.h"
#include "ops/observer.h"

namespace ringfuse {

// Runs one set's agreed batches on GPUs. An operation is done once its work is on a stream; its
// `Ordering` and the watchdog take over from there.
class GpuExecutor {
 public:
  GpuExecutor(cuda::Gpus& gpus, const Topology& hosts, int set, const Settings& settings,
              Observer& observer);

  // On the submitting thread, before the operation is signed. It may set its error.
  void admit(Operation& operation);

  // A subset's vote for the launch turn, within a round (`cuda/launch_turn.h`). If that passes, the
  // round's `run` has the turn. Otherwise, or with nothing to run, the promise must be withdrawn.
  [[nodiscard]] bool makes_promises() const { return makes_promises_; }
  Ballot promise_turn(std::function<void()> recall);
  void withdraw_promise() { promise_.reset(); }

  // Calls `finish` for each batch that it launches, and sets the error of every operation that it
  // refuses instead. Collective.
  void run(Context& context, std::span<const Batch> batches,
           const std::function<void(const Batch&)>& finish);

  // For messages, which have an NCCL communicator for each pair of GPUs. `order` is their `admit`.
  void order(Operation& operation);
  cuda::LaunchTurn& turn() { return gpus_.turn(); }
  // These two need the turn. The first makes `id`, and returns true, if the pair is new.
  bool name_pair(const Operation& send, int peers_gpu, cuda::CommId& id);
  // An error fails the job.
  void launch_message(const OperationPtr& operation, int peers_gpu, bool in_place,
                      const cuda::CommId& id, Waiter& waiter);

  // After the last round: waits for the GPUs, and frees the communicators.
  void close(Interrupter* interrupter);

 private:
  [[nodiscard]] bool is_large(std::size_t bytes) const;
  [[nodiscard]] bool may_go_in_place(const Batch& batch, const Member& member) const;
  int gpu_of(const Batch& batch);
  void allocate_for(GpuTransfer& transfer);
  std::string prepare(Context& context, std::span<GpuTransfer> transfers,
                      std::span<std::uint8_t> in_place, cuda::LaunchTurn::Claim& claim);
  std::string vote(Context& context, const std::string& problem, std::span<std::uint8_t> in_place,
                   cuda::LaunchTurn::Claim& claim);
  void launch(GpuTransfer& transfer, const std::shared_ptr<cuda::Clique>& clique, Waiter& waiter);

  cuda::Gpus& gpus_;
  const Topology& hosts_;
  int set_;
  const Settings& settings_;
  Observer& observer_;
  GpuSlots slots_;
  std::atomic<int> gpu_of_join_{kHost};
  std::atomic<bool> makes_promises_{false};  // Once all members are known to answer a recall.
  std::unique_ptr<cuda::LaunchTurn::Claim> promise_;
  std::map<int, std::shared_ptr<cuda::Clique>> cliques_;               // By slot.
  std::map<std::array<int, 3>, std::shared_ptr<cuda::Clique>> pairs_;  // By peer, and both GPUs.
  std::mutex closing_mutex_;
};

}  // namespace ringfuse

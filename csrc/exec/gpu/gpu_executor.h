#pragma once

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
#include "ops/observer.h"

namespace ringfuse {

// Runs one set's agreed batches on GPUs. An operation is done once its work is on the stream; its
// `Ordering` and the watchdog take over from there.
class GpuExecutor {
 public:
  GpuExecutor(cuda::Gpus& gpus, const Topology& hosts, int set, const Settings& settings,
              Observer& observer);

  // On the submitting thread, before the operation is identified. It may set its error.
  void admit(Operation& operation);

  // Calls `finish` for each batch that it launches, and sets the error of every operation that it
  // refuses instead. Collective.
  void run(Context& context, std::span<const Batch> batches,
           const std::function<void(const Batch&)>& finish);

  // After the last round: waits for the GPUs, and frees the communicators.
  void close();

 private:
  int gpu_of(const Batch& batch);
  void allocate_for(GpuTransfer& transfer);
  std::string vote(Context& context, std::span<GpuTransfer> transfers, const std::string& problem,
                   cuda::LaunchTurn::Claim& claim) const;
  void launch(const GpuTransfer& transfer, const std::shared_ptr<cuda::Clique>& clique,
              Waiter& waiter);

  cuda::Gpus& gpus_;
  const Topology& hosts_;
  int set_;
  std::size_t buffer_bytes_;
  Observer& observer_;
  GpuSlots slots_;
  std::atomic<int> gpu_of_join_{kHost};
  std::map<int, std::shared_ptr<cuda::Clique>> cliques_;  // By slot.
  std::mutex closing_mutex_;
};

}  // namespace ringfuse

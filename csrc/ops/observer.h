#pragma once

#include <cstdint>
#include <span>

#include "collectives/algorithm.h"
#include "core/gpu_times.h"
#include "ops/operation.h"
#include "ops/plan.h"

namespace ringfuse {

// Told what the engine does, as it does it. Calls come from the hot path and must be quick.
// `on_submit` comes from any thread; the others never overlap each other.
class Observer {
 public:
  virtual ~Observer() = default;

  // While it is not, the engine may leave calls out.
  [[nodiscard]] virtual bool listening() const = 0;

  virtual void on_submit(const OperationPtr& operation) = 0;
  // This rank has published work that needs its peers, and does until the next agreement.
  virtual void on_wait_begin() = 0;
  // A round has concluded, and all ranks have these operations.
  virtual void on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) = 0;
  virtual void on_transfer_begin() = 0;
  virtual void on_transfer_end(const Batch& batch, Route route) = 0;
  // On a GPU a transfer is only the launch. What this returns, if anything, is called from another
  // thread once the GPU has done the work.
  virtual GpuReport on_gpu_launch(const Batch& batch, int gpu) = 0;
  // A message has gone or come. This and its `on_complete` may overlap the other calls.
  virtual void on_message(const OperationPtr& operation, std::string_view route) = 0;
  // With or without an error, and with or without having been agreed.
  virtual void on_complete(const OperationPtr& operation) = 0;
};

}  // namespace ringfuse

#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ringfuse/errors.h"
#include "ringfuse/export.h"
#include "ringfuse/tensor.h"

namespace ringfuse {

class Engine;
struct Operation;

/// The result is `postscale * reduce(prescale * x)`.
struct AllreduceOptions {
  /// Pairs the operation across ranks. Unnamed operations pair in the order of their submission.
  std::string name;
  ReduceOp op = ReduceOp::kAverage;
  double prescale = 1.0;
  double postscale = 1.0;
  /// A bucket is never fused with another operation, so its rounding does not depend on timing,
  /// even between hosts.
  bool bucket = false;
};

/// Lets an embedding program, such as an interpreter, break into waits.
class RINGFUSE_API Interrupter {
 public:
  virtual ~Interrupter() = default;
  /// Called on a waiting thread every 50 ms between transfers, with no lock held. If it throws, so
  /// does the wait, and the operation goes on in the background.
  virtual void handle_signals() = 0;
  /// Called on a waiting thread whose transfer has stood still for a second. It must not call into
  /// Ringfuse. Returning true fails the communicator.
  virtual bool interrupt_pending() = 0;
};

/// An asynchronous operation. Dropping the handle does not cancel it.
class RINGFUSE_API Handle {
 public:
  /// Whether the operation had completed, or failed, on entry. It makes progress without
  /// blocking, unless MPI's thread level leaves the transfers between hosts to this call.
  bool poll() const;  // NOLINT(modernize-use-nodiscard): progress alone is a reason to call it
  /// Blocks until the operation completes, and throws its error if it failed.
  void wait() const;
  /// Waits, and returns the output that an allgather allocated.
  [[nodiscard]] TensorView result() const;

 private:
  friend class Communicator;
  Handle(std::weak_ptr<Engine> engine, std::shared_ptr<Operation> operation);

  std::weak_ptr<Engine> engine_;
  std::shared_ptr<Operation> operation_;
};

/// One rank's end of a job. Any thread may call any method, and ranks may submit named operations
/// in any order. An output is either the input itself or does not overlap it.
class RINGFUSE_API Communicator {
 public:
  /// Joins the job that `mpirun` or `srun` started, or makes a job of one rank. Reads the
  /// `RINGFUSE_*` and `HOROVOD_*` variables. Collective.
  static Communicator from_environment(std::shared_ptr<Interrupter> interrupter = nullptr);

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) = delete;
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;

  void allreduce(TensorView input, TensorView output, AllreduceOptions options = {});
  [[nodiscard]] Handle allreduce_async(TensorView input, TensorView output,
                                       AllreduceOptions options = {});

  /// One operation over many tensors, which may differ in dtype.
  void grouped_allreduce(std::vector<TensorView> inputs, std::vector<TensorView> outputs,
                         AllreduceOptions options = {});
  [[nodiscard]] Handle grouped_allreduce_async(std::vector<TensorView> inputs,
                                               std::vector<TensorView> outputs,
                                               AllreduceOptions options = {});

  /// Copies the root's `input` to every rank's `output`.
  void broadcast(TensorView input, TensorView output, int root, std::string name = {});
  [[nodiscard]] Handle broadcast_async(TensorView input, TensorView output, int root,
                                       std::string name = {});

  /// Joins the inputs along their first dimension, which may differ between ranks.
  TensorView allgather(TensorView input, std::string name = {});
  [[nodiscard]] Handle allgather_async(TensorView input, std::string name = {});

  void barrier();
  [[nodiscard]] Handle barrier_async();

  /// Records every rank into the Chrome trace at rank 0's `path`. Both calls are collective.
  void start_timeline(const std::string& path, bool mark_cycles = false);
  void stop_timeline();

  /// Adds a span to the calling thread's track in the timeline, if one is running. Spans nest.
  void begin_span(std::string_view name);
  void end_span();

  /// Ends the job for all ranks: what they have agreed on finishes, and the rest fails. With a
  /// timeline running, waits for the other ranks to shut down too. The destructor calls it.
  void shutdown();

 private:
  friend class CommunicatorFactory;
  struct State;
  explicit Communicator(std::unique_ptr<State> state);
  Handle start(std::shared_ptr<Operation> operation);

  std::unique_ptr<State> state_;
};

/// A timeline span that lasts for a scope.
class Span {
 public:
  Span(Communicator& communicator, std::string_view name) : communicator_(communicator) {
    communicator_.begin_span(name);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() { communicator_.end_span(); }

 private:
  Communicator& communicator_;
};

}  // namespace ringfuse

#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ringfuse/errors.h"
#include "ringfuse/export.h"
#include "ringfuse/membership.h"
#include "ringfuse/tensor.h"

namespace ringfuse {

class Engine;
struct Operation;

/// How floating-point tensors travel. The 16-bit types narrow float32 and float64. The integers
/// quantize sums and averages in scaled blocks, between hosts only, and not on GPUs.
enum class Compression : std::uint8_t { kNone, kFloat16, kBFloat16, kInt8, kInt4 };

/// The result is `postscale * reduce(prescale * x)`.
struct ReduceOptions {
  /// Pairs the operation across ranks. Unnamed operations pair in the order of their submission.
  std::string name;
  ReduceOp op = ReduceOp::kAverage;
  double prescale = 1.0;
  double postscale = 1.0;
  /// A bucket is never fused with another operation, so its rounding does not depend on timing,
  /// even between hosts.
  bool bucket = false;
  Compression compression = Compression::kNone;
};

struct GatherOptions {
  std::string name;
  /// Whether ranks that have joined give no rows. Otherwise they make the operation fail.
  bool allow_join = false;
};

/// Where the rows of an alltoall or a gather go, if not to a new result. If other rows come than it
/// is for, the wait throws `std::invalid_argument` on this rank alone.
struct Destination {
  TensorView tensor;                   ///< Dense.
  std::vector<std::int64_t> splits{};  ///< The rows from each rank, or empty for any that fill it.
};

/// For a `recv` that takes a message of any rank.
inline constexpr int kAnySource = -1;

/// Lets an embedding program, such as an interpreter, break into waits.
class RINGFUSE_API Interrupter {
 public:
  virtual ~Interrupter() = default;
  /// Called on a waiting thread every 50 to 200 ms between transfers, with no lock held. If it
  /// throws, so does the wait, and the operation goes on in the background.
  virtual void handle_signals() = 0;
  /// Called on a waiting thread whose transfer has stood still for a second. It must not call into
  /// Ringfuse. Returning true fails the communicator.
  virtual bool interrupt_pending() = 0;
};

/// An asynchronous operation. Dropping the handle does not cancel it.
class RINGFUSE_API Handle {
 public:
  Handle(const Handle& other);
  Handle(Handle&&) noexcept = default;
  Handle& operator=(Handle other) noexcept;
  ~Handle();

  /// Whether the operation had completed, or failed, on entry. It makes progress without
  /// blocking, unless MPI's thread level leaves the transfers between hosts to this call.
  bool poll() const;  // NOLINT(modernize-use-nodiscard): progress alone is a reason to call it
  /// Whether `wait` would return at once. It makes no progress.
  [[nodiscard]] bool ready() const;
  /// Whether it is `ready`, and every rank submitted it, so none had joined.
  [[nodiscard]] bool had_all_ranks() const;
  /// Blocks until the operation completes, and throws its error if it failed. On a GPU it blocks
  /// only until the work is launched, and puts the later work of its tensors' streams after it.
  void wait() const;
  /// The same, but for the later work of `stream`.
  void wait(Stream stream) const;
  /// Waits, and on a GPU also blocks until the work has finished there, as `poll` tells.
  void synchronize() const;
  /// Waits, and returns an output that the operation allocated. On a GPU it is for
  /// use on the stream that waited, which must outlive it.
  [[nodiscard]] TensorView result(std::size_t index = 0) const;
  /// Waits, and returns how many rows of that output came from each rank.
  [[nodiscard]] std::vector<std::int64_t> rows_by_rank(std::size_t index = 0) const;
  /// Waits, and returns the rank of the job that a `recv` took its message from.
  [[nodiscard]] int source() const;
  /// Starts the work in the background at once. Otherwise, where the host has no spare cores, it
  /// waits until some rank needs it.
  void hurry() const;
  /// Says that the program may never wait, as dropping the last handle does. A later operation on
  /// the same memory then waits for this one when it is submitted, and is not refused.
  void detach() const;

 private:
  friend class Communicator;
  explicit Handle(std::shared_ptr<Operation> operation);
  void await_engine() const;

  std::shared_ptr<Operation> operation_;
};

/// One rank's end of a job, or of a subset of its ranks. Any thread may call any method, and ranks
/// may submit named operations in any order.
///
/// An output is either its input itself, or overlaps no other tensor of a pending operation. An
/// operation is pending until its handle has said that it is complete. A call that breaks this, or
/// has another bad argument, throws `std::invalid_argument`. It keeps its place, so the peers'
/// matching call fails too.
class RINGFUSE_API Communicator {
 public:
  /// Joins the job that `ringfuse run`, `mpirun` or `srun` started, or makes a job of one rank.
  /// Reads the `RINGFUSE_*` and `HOROVOD_*` variables. Collective.
  static Communicator from_environment(std::shared_ptr<Interrupter> interrupter = nullptr,
                                       const Membership& membership = {});

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) = delete;
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;
  /// Among the ranks that have this rank's `local_rank`.
  [[nodiscard]] int cross_rank() const;
  [[nodiscard]] int cross_size() const;
  /// Whether all hosts have the same number of ranks.
  [[nodiscard]] bool is_homogeneous() const;
  /// What carries messages between hosts: "mpi", "tcp", or "none" in a job of one rank.
  [[nodiscard]] std::string_view transport() const;
  /// False if MPI runs below `MPI_THREAD_MULTIPLE`.
  [[nodiscard]] bool transport_allows_threads() const;

  /// A communicator for some of the job's ranks, which it numbers from 0 in ascending order. Its
  /// members all call this, and no others; ranks make the subsets that they share in one order.
  /// Subsets may overlap, and make progress independently. They end with the job.
  [[nodiscard]] Communicator subset(std::vector<int> ranks);

  void allreduce(const TensorView& input, const TensorView& output,
                 const ReduceOptions& options = {});
  [[nodiscard]] Handle allreduce_async(TensorView input, TensorView output,
                                       ReduceOptions options = {});

  /// One operation over many tensors, which may differ in dtype.
  void grouped_allreduce(std::vector<TensorView> inputs, std::vector<TensorView> outputs,
                         ReduceOptions options = {});
  [[nodiscard]] Handle grouped_allreduce_async(std::vector<TensorView> inputs,
                                               std::vector<TensorView> outputs,
                                               ReduceOptions options = {});

  /// Reduces the inputs, and gives each rank its `share_of` their rows.
  void reducescatter(TensorView input, TensorView output, ReduceOptions options = {});
  [[nodiscard]] Handle reducescatter_async(TensorView input, TensorView output,
                                           ReduceOptions options = {});
  [[nodiscard]] Handle grouped_reducescatter_async(std::vector<TensorView> inputs,
                                                   std::vector<TensorView> outputs,
                                                   ReduceOptions options = {});
  /// The first `rows % size()` ranks get one row more than the others.
  [[nodiscard]] std::int64_t share_of(std::int64_t rows) const;

  /// Copies the root's `input` to every rank's `output`. In a subset too, `root` is a rank of the
  /// whole job.
  void broadcast(TensorView input, TensorView output, int root, std::string name = {});
  [[nodiscard]] Handle broadcast_async(TensorView input, TensorView output, int root,
                                       std::string name = {});

  /// Joins the inputs along their first dimension, which may differ between ranks.
  TensorView allgather(TensorView input, std::string name = {});
  [[nodiscard]] Handle allgather_async(TensorView input, std::string name = {});
  [[nodiscard]] Handle grouped_allgather_async(std::vector<TensorView> inputs,
                                               GatherOptions options = {});
  /// For inputs of one shape on all ranks. `output` is dense, and `input` may be this rank's part
  /// of it.
  void allgather_into(TensorView input, TensorView output, std::string name = {});
  [[nodiscard]] Handle allgather_into_async(TensorView input, TensorView output,
                                            std::string name = {});

  /// Sends the first `splits[0]` rows to rank 0, the next `splits[1]` to rank 1, and so on; equal
  /// shares without `splits`. The result is what arrived, in rank order.
  [[nodiscard]] Handle alltoall_async(TensorView input,
                                      std::optional<std::vector<std::int64_t>> splits = {},
                                      std::string name = {},
                                      std::optional<Destination> output = {});
  void alltoall(TensorView input, std::optional<std::vector<std::int64_t>> splits,
                Destination output, std::string name = {});

  /// An allreduce whose result only the root gets. The other ranks' `output` is ignored.
  void reduce(TensorView input, TensorView output, int root, ReduceOptions options = {});
  [[nodiscard]] Handle reduce_async(TensorView input, TensorView output, int root,
                                    ReduceOptions options = {});

  /// An allgather whose result only the root gets. The others' has no rows.
  [[nodiscard]] Handle gather_async(TensorView input, int root, std::string name = {},
                                    std::optional<Destination> output = {});

  /// Divides the root's rows among the ranks, as an alltoall does. Of the other ranks' `input` only
  /// the dtype and the shape of a row matter. `output` is dense.
  [[nodiscard]] Handle scatter_async(TensorView input, int root,
                                     std::optional<std::vector<std::int64_t>> splits = {},
                                     std::string name = {}, std::optional<TensorView> output = {});

  /// Messages between two ranks, which are numbered as in the whole job. A `recv` takes the
  /// earliest message of its source and tag, which must have its dtype and its number of elements.
  /// A `send` is complete once its tensor may be used again, for which it may need its `recv`.
  void send(TensorView tensor, int destination, int tag = 0);
  [[nodiscard]] Handle send_async(TensorView tensor, int destination, int tag = 0);
  /// Returns the sender.
  int recv(TensorView tensor, int source, int tag = 0);
  [[nodiscard]] Handle recv_async(TensorView tensor, int source, int tag = 0);

  /// If a wait then lasts longer for a rank that has not submitted its part, this communicator ends
  /// for all its ranks, with a `ShutdownError` that says who was late. Zero means no limit.
  void set_timeout(std::chrono::milliseconds timeout);

  /// Uninitialised host memory that the other ranks of this host can reach. An allreduce within a
  /// host makes no copy if all its tensors are in such memory on every rank. Not collective. The
  /// memory may outlive the communicator, and a forked child may share it.
  [[nodiscard]] TensorView allocate(DType dtype, std::vector<std::int64_t> shape);

  /// Uninitialised memory of the tensor's dtype, on its device. A GPU's is for use on the legacy
  /// default stream.
  [[nodiscard]] TensorView allocate_like(const TensorView& tensor, std::vector<std::int64_t> shape);

  void barrier();
  [[nodiscard]] Handle barrier_async();

  /// Does the work until more than `seen` operations have ended on this rank, and returns their
  /// number. With `Handle::ready`, one thread can so wait for any of many. `timeout` ends the wait
  /// early, though not during a transfer.
  std::uint64_t await_completions(std::uint64_t seen,
                                  std::optional<std::chrono::microseconds> timeout = {});

  /// Says that this rank has run out of data, and returns the last rank to say so. Until then it
  /// takes part in the others' allreduces with values that change nothing, though an average still
  /// divides by `size()`. `gpu` is for those values, if this rank has used none so far.
  int join(int gpu = kHost);

  /// Records every rank into the Chrome trace at rank 0's `path`. Both calls are collective.
  void start_timeline(const std::string& path, bool mark_cycles = false);
  void stop_timeline();

  /// Adds a span to the calling thread's track in the timeline, if one is running. Spans nest.
  void begin_span(std::string_view name);
  void end_span();

  /// Ends this communicator for all its ranks: what they have agreed on finishes, and the rest
  /// fails. The job's also ends this rank's subsets and, with a timeline running, waits for the
  /// other ranks to shut down too. The destructor calls it.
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

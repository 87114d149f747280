#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>

#include "cuda/kernels/adasum_step.h"
#include "cuda/kernels/dense_copy.h"
#include "cuda/kernels/general_copy.h"
#include "ringfuse/errors.h"
#include "ringfuse/tensor.h"

namespace ringfuse::cuda {

using Event = struct OpaqueEvent*;
using Comm = struct OpaqueComm*;
using CommId = std::array<char, 128>;

inline constexpr const char* kOutOfMemoryAdvice =
    "Ringfuse and NCCL allocate outside the framework's cache. Free some of "
    "that, as torch.cuda.empty_cache() does, or use a smaller batch.";

// What NCCL does with the values.
struct NcclReduction {
  DType dtype;
  ReduceOp op;
};

// Every call that Ringfuse makes to CUDA and NCCL. The module that needs the toolkit implements it,
// and so does a double in the tests. Any thread may call it, between `enter` and `leave` unless it
// says otherwise. Failures are thrown as `Error`. Only `destroy` and `abort` may wait for the GPU.
class Api {
 public:
  virtual ~Api() = default;

  // These three need no GPU entered. An identity is the same in every process that sees the GPU.
  virtual int gpu_count() = 0;
  virtual std::string identity_of(int gpu) = 0;
  virtual int gpu_of(const void* memory) = 0;

  // They nest, and leave the thread's current device as they found it.
  virtual void enter(int gpu) = 0;
  virtual void leave() noexcept = 0;

  // Of the highest priority, and not synchronised with the legacy default stream.
  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;
  virtual bool is_capturing(Stream stream) = 0;

  virtual Event create_event(bool timed) = 0;
  virtual void destroy_event(Event event) noexcept = 0;
  virtual void record(Event event, Stream stream) = 0;
  // For the event as last recorded: recording it again later changes nothing.
  virtual void wait(Stream stream, Event event) = 0;
  virtual bool has_happened(Event event) = 0;
  virtual double seconds_between(Event begin, Event end) = 0;

  // In the order of the stream.
  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  virtual void release(void* memory, Stream stream) noexcept = 0;

  virtual void launch(const DenseCopy& table, Stream stream) = 0;
  virtual void launch(const GeneralCopy& table, Stream stream) = 0;
  virtual void launch(const AdasumStep& step, Stream stream) = 0;

  // NVTX.
  virtual void begin_range(const std::string& name) = 0;
  virtual void end_range() noexcept = 0;

  // These two load NCCL, and need no GPU entered. A version is as in 22803 for 2.28.3.
  virtual int nccl_version() = 0;
  virtual std::string nccl_path() = 0;

  virtual CommId create_comm_id() = 0;
  // It waits for all the ranks. A communicator that is not `blocking` would start a thread for each
  // group, and before NCCL 2.26 keep state in the thread that launched last.
  virtual Comm create_comm(const CommId& id, int size, int rank, bool blocking) = 0;
  // Throws the error that the communicator has met in the background, if any.
  virtual void check_comm(Comm comm) = 0;
  // Lets its last sends leave, and frees it. This may wait for the host's other ranks to do so too.
  virtual void destroy(Comm comm) noexcept = 0;
  // Ends its kernels and frees it.
  virtual void abort(Comm comm) noexcept = 0;

  virtual void begin_group() = 0;
  // NCCL connects ranks when it first needs to, so this may wait for them, or for an abort.
  virtual void end_group() = 0;

  // Counts are in scalars, and of one rank's share. All ranks make these calls in one order.
  virtual void allreduce(const void* from, void* to, std::size_t count, NcclReduction reduction,
                         Comm comm, Stream stream) = 0;
  virtual void reducescatter(const void* from, void* to, std::size_t count, NcclReduction reduction,
                             Comm comm, Stream stream) = 0;
  // `to` may be null but on the root.
  virtual void reduce(const void* from, void* to, std::size_t count, NcclReduction reduction,
                      int root, Comm comm, Stream stream) = 0;
  virtual void allgather(const void* from, void* to, std::size_t bytes, Comm comm,
                         Stream stream) = 0;
  virtual void broadcast(const void* from, void* to, std::size_t bytes, int root, Comm comm,
                         Stream stream) = 0;
  virtual void send(const void* from, std::size_t bytes, int peer, Comm comm, Stream stream) = 0;
  virtual void receive(void* to, std::size_t bytes, int peer, Comm comm, Stream stream) = 0;
};

// Loads the module. Throws an `Error` that says what is missing and how to get it.
RINGFUSE_API std::shared_ptr<Api> load_api();

class OnGpu {
 public:
  OnGpu(Api& api, int gpu) : api_(api) { api_.enter(gpu); }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() { api_.leave(); }

 private:
  Api& api_;
};

// For destructors. If the GPU can no longer be entered, what was on it has gone already.
template <class Cleanup>
void clean_up_on(Api& api, int gpu, Cleanup cleanup) noexcept {  // NOLINT(*-exception-escape)
  try {
    const OnGpu on_gpu(api, gpu);
    cleanup();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace ringfuse::cuda

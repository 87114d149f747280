#pragma once

#include <cuda_runtime_api.h>

#include "cuda/api.h"

namespace ringfuse::cuda {

// The real thing. Its members are in cuda_calls.cpp, nccl_calls.cpp and kernels.cu.
class ModuleApi final : public Api {
 public:
  int gpu_count() override;
  std::string identity_of(int gpu) override;
  int gpu_of(const void* memory) override;
  void enter(int gpu) override;
  void leave() noexcept override;

  Stream create_stream() override;
  void destroy_stream(Stream stream) noexcept override;
  bool is_capturing(Stream stream) override;

  Event create_event(bool timed) override;
  void destroy_event(Event event) noexcept override;
  void record(Event event, Stream stream) override;
  void wait(Stream stream, Event event) override;
  bool has_happened(Event event) override;
  double seconds_between(Event begin, Event end) override;

  void* allocate(std::size_t bytes, Stream stream) override;
  void release(void* memory, Stream stream) noexcept override;

  void launch(const DenseCopy& table, Stream stream) override;
  void launch(const GeneralCopy& table, Stream stream) override;
  void launch(const AdasumStep& step, Stream stream) override;

  void begin_range(const std::string& name) override;
  void end_range() noexcept override;

  int nccl_version() override;
  std::string nccl_path() override;

  CommId create_comm_id() override;
  Comm create_comm(const CommId& id, int size, int rank, bool blocking) override;
  void check_comm(Comm comm) override;
  void destroy(Comm comm) noexcept override;
  void abort(Comm comm) noexcept override;

  void begin_group() override;
  void end_group() override;
  void allreduce(const void* from, void* to, std::size_t count, NcclReduction reduction, Comm comm,
                 Stream stream) override;
  void reducescatter(const void* from, void* to, std::size_t count, NcclReduction reduction,
                     Comm comm, Stream stream) override;
  void reduce(const void* from, void* to, std::size_t count, NcclReduction reduction, int root,
              Comm comm, Stream stream) override;
  void allgather(const void* from, void* to, std::size_t bytes, Comm comm, Stream stream) override;
  void broadcast(const void* from, void* to, std::size_t bytes, int root, Comm comm,
                 Stream stream) override;
  void send(const void* from, std::size_t bytes, int peer, Comm comm, Stream stream) override;
  void receive(void* to, std::size_t bytes, int peer, Comm comm, Stream stream) override;
};

// Throws an `Error` unless `result` is a success.
void check(cudaError_t result, const char* call);

inline cudaStream_t raw(Stream stream) { return static_cast<cudaStream_t>(stream); }

// Makes sure that the kernels are on the current GPU. CUDA would load each at its first launch,
// which can wait for running kernels, NCCL's among them.
void load_kernels();

}  // namespace ringfuse::cuda

extern "C" RINGFUSE_API ringfuse::cuda::Api* ringfuse_cuda_api();

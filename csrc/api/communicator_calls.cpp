// A communicator's collectives.
#include <algorithm>

#include "api/communicator_state.h"
#include "core/strided.h"
#include "ops/requests.h"
#include "ringfuse/communicator.h"

namespace ringfuse {
namespace {

OperationPtr run(Engine& engine, OperationPtr operation) {
  engine.submit_and_wait(operation);
  operation->hand_over();
  return operation;
}

OperationPtr one(const Engine& engine, Kind kind, TensorView input, TensorView output,
                 ReduceOptions options) {
  return make_reduction({kind}, only(input), only(output), std::move(options),
                        engine.group().hosts);
}

OperationPtr grouped(const Engine& engine, Kind kind, std::vector<TensorView> inputs,
                     std::vector<TensorView> outputs, ReduceOptions options) {
  return make_reduction({kind, true}, inputs, outputs, std::move(options), engine.group().hosts);
}

}  // namespace

Handle Communicator::start(std::shared_ptr<Operation> operation) {
  state_->engine->submit(operation);
  return Handle(std::move(operation));
}

void Communicator::allreduce(const TensorView& input, const TensorView& output,
                             const ReduceOptions& options) {
  state_->engine->allreduce({input, output, options});
}

Handle Communicator::allreduce_async(TensorView input, TensorView output, ReduceOptions options) {
  return start(one(*state_->engine, Kind::kAllreduce, std::move(input), std::move(output),
                   std::move(options)));
}

void Communicator::grouped_allreduce(std::vector<TensorView> inputs,
                                     std::vector<TensorView> outputs, ReduceOptions options) {
  Engine& engine = *state_->engine;
  run(engine,
      grouped(engine, Kind::kAllreduce, std::move(inputs), std::move(outputs), std::move(options)));
}

Handle Communicator::grouped_allreduce_async(std::vector<TensorView> inputs,
                                             std::vector<TensorView> outputs,
                                             ReduceOptions options) {
  return start(grouped(*state_->engine, Kind::kAllreduce, std::move(inputs), std::move(outputs),
                       std::move(options)));
}

void Communicator::reducescatter(TensorView input, TensorView output, ReduceOptions options) {
  Engine& engine = *state_->engine;
  run(engine,
      one(engine, Kind::kReducescatter, std::move(input), std::move(output), std::move(options)));
}

Handle Communicator::reducescatter_async(TensorView input, TensorView output,
                                         ReduceOptions options) {
  return start(one(*state_->engine, Kind::kReducescatter, std::move(input), std::move(output),
                   std::move(options)));
}

Handle Communicator::grouped_reducescatter_async(std::vector<TensorView> inputs,
                                                 std::vector<TensorView> outputs,
                                                 ReduceOptions options) {
  return start(grouped(*state_->engine, Kind::kReducescatter, std::move(inputs), std::move(outputs),
                       std::move(options)));
}

std::int64_t Communicator::share_of(std::int64_t rows) const {
  return std::int64_t(share_of_rows(rows, rank(), size()).count);
}

void Communicator::broadcast(TensorView input, TensorView output, int root, std::string name) {
  Engine& engine = *state_->engine;
  run(engine, make_broadcast(std::move(input), std::move(output), root, engine.group().job_ranks,
                             std::move(name)));
}

Handle Communicator::broadcast_async(TensorView input, TensorView output, int root,
                                     std::string name) {
  return start(make_broadcast(std::move(input), std::move(output), root,
                              state_->engine->group().job_ranks, std::move(name)));
}

TensorView Communicator::allgather(TensorView input, std::string name) {
  const Handle handle = allgather_async(std::move(input), std::move(name));
  return handle.result();
}

Handle Communicator::allgather_async(TensorView input, std::string name) {
  return start(make_allgather(false, only(input), {std::move(name)}));
}

Handle Communicator::grouped_allgather_async(std::vector<TensorView> inputs,
                                             GatherOptions options) {
  return start(make_allgather(true, inputs, std::move(options)));
}

Handle Communicator::allgather_into_async(TensorView input, TensorView output, std::string name) {
  return start(
      make_allgather_into(std::move(input), std::move(output), state_->hosts(), std::move(name)));
}

void Communicator::allgather_into(TensorView input, TensorView output, std::string name) {
  run(*state_->engine,
      make_allgather_into(std::move(input), std::move(output), state_->hosts(), std::move(name)));
}

Handle Communicator::alltoall_async(TensorView input,
                                    std::optional<std::vector<std::int64_t>> splits,
                                    std::string name, std::optional<Destination> output) {
  return start(make_alltoall(std::move(input), std::move(splits), std::move(output), size(),
                             std::move(name)));
}

void Communicator::alltoall(TensorView input, std::optional<std::vector<std::int64_t>> splits,
                            Destination output, std::string name) {
  run(*state_->engine, make_alltoall(std::move(input), std::move(splits), std::move(output), size(),
                                     std::move(name)));
}

void Communicator::reduce(TensorView input, TensorView output, int root, ReduceOptions options) {
  run(*state_->engine,
      make_reduce(std::move(input), std::move(output), root, state_->ranks(), std::move(options)));
}

Handle Communicator::reduce_async(TensorView input, TensorView output, int root,
                                  ReduceOptions options) {
  return start(
      make_reduce(std::move(input), std::move(output), root, state_->ranks(), std::move(options)));
}

Handle Communicator::gather_async(TensorView input, int root, std::string name,
                                  std::optional<Destination> output) {
  return start(
      make_gather(std::move(input), root, std::move(output), state_->ranks(), std::move(name)));
}

Handle Communicator::scatter_async(TensorView input, int root,
                                   std::optional<std::vector<std::int64_t>> splits,
                                   std::string name, std::optional<TensorView> output) {
  return start(make_scatter(std::move(input), root, std::move(splits), std::move(output),
                            state_->ranks(), std::move(name)));
}

void Communicator::send(TensorView tensor, int destination, int tag) {
  run(*state_->engine,
      make_message(Kind::kSend, std::move(tensor), destination, tag, state_->ranks()));
}

Handle Communicator::send_async(TensorView tensor, int destination, int tag) {
  return start(make_message(Kind::kSend, std::move(tensor), destination, tag, state_->ranks()));
}

int Communicator::recv(TensorView tensor, int source, int tag) {
  return run(*state_->engine,
             make_message(Kind::kRecv, std::move(tensor), source, tag, state_->ranks()))
      ->sender;
}

Handle Communicator::recv_async(TensorView tensor, int source, int tag) {
  return start(make_message(Kind::kRecv, std::move(tensor), source, tag, state_->ranks()));
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds kLongest = std::chrono::years(100);  // The clock can add it.
  state_->engine->set_timeout(std::clamp(timeout, {}, kLongest));
}

TensorView Communicator::allocate(DType dtype, std::vector<std::int64_t> shape) {
  const std::shared_ptr<Heap>& heap = state_->services->heap;
  // After a failure a slow peer may still write to a place that this rank has freed.
  if (!heap || state_->services->failures.reported() || state_->engine->in_forked_child()) {
    return TensorView::allocate(dtype, std::move(shape));
  }
  std::shared_ptr<void> memory = heap->allocate(bytes_to_allocate(dtype, shape));
  return {memory.get(), dtype, std::move(shape), {}, std::move(memory)};
}

TensorView Communicator::allocate_like(const TensorView& tensor, std::vector<std::int64_t> shape) {
  if (tensor.gpu == kHost) return TensorView::allocate(tensor.dtype, std::move(shape));
  TensorView allocated{nullptr, tensor.dtype, std::move(shape)};
  const std::shared_ptr<cuda::Gpu> gpu = state_->services->gpus.get(tensor.gpu);
  const cuda::OnGpu on_gpu(gpu->api(), tensor.gpu);
  gpu->allocate(allocated, nullptr);
  return allocated;
}

void Communicator::barrier() { run(*state_->engine, make_barrier()); }

Handle Communicator::barrier_async() { return start(make_barrier()); }

std::uint64_t Communicator::await_completions(std::uint64_t seen,
                                              std::optional<std::chrono::microseconds> timeout) {
  return state_->engine->await_completions(seen, timeout ? Clock::now() + *timeout : kNever);
}

int Communicator::join(int gpu) { return run(*state_->engine, make_join(gpu))->last_to_join; }

}  // namespace ringfuse

#include "exec/gpu/gpu_executor.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "collectives/collectives.h"
#include "core/text.h"
#include "cuda/sequence.h"
#include "exec/gpu/gpu_rendezvous.h"

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBetweenVotes = 20us;
// From this share of the buffer up, an NCCL call of its own costs a tensor less than two copies.
constexpr std::size_t kLargeTensorsPerBuffer = 4;

std::vector<Stream> streams_of(const Operation& operation) {
  std::vector<Stream> streams;
  for (const auto* tensors : {&operation.inputs, &operation.outputs}) {
    for (const TensorView& tensor : *tensors) {
      if (const char* obstacle = cuda::obstacle_in(tensor)) {
        throw Error(cat("a GPU tensor ", obstacle, "; pass a contiguous copy of it"));
      }
      if (std::find(streams.begin(), streams.end(), tensor.stream) == streams.end()) {
        streams.push_back(tensor.stream);
      }
    }
  }
  return streams;
}

void refuse(const Batch& batch, const std::string& why) {
  for (const Member& member : batch.members) {
    member.operation->error =
        std::make_exception_ptr(Error(member.operation->label() + ": " + why));
  }
}

class NvtxRange {
 public:
  NvtxRange(cuda::Api& api, const Batch& batch) : api_(api) {
    const std::size_t others = batch.members.size() - 1;
    api_.begin_range("ringfuse " + batch.first().label() +
                     (others == 0 ? "" : " and " + std::to_string(others) + " more"));
  }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange() { api_.end_range(); }

 private:
  cuda::Api& api_;
};

}  // namespace

GpuExecutor::GpuExecutor(cuda::Gpus& gpus, const Topology& hosts, int set, const Settings& settings,
                         Observer& observer)
    : gpus_(gpus),
      hosts_(hosts),
      set_(set),
      buffer_bytes_(settings.gpu_buffer_bytes),
      observer_(observer) {}

void GpuExecutor::admit(Operation& operation) {
  if (operation.kind == Kind::kJoin) {
    gpu_of_join_ = std::exchange(operation.gpu, kHost);
    return;
  }
  operation.gpu_slot = slots_.slot_of(operation.gpu);
  if (operation.error) return;
  try {
    const std::shared_ptr<cuda::Gpu> gpu = gpus_.get(operation.gpu);
    const cuda::OnGpu on_gpu(gpu->api(), gpu->index());
    operation.ordering = std::make_shared<cuda::Ordering>(gpu, streams_of(operation));
  } catch (const Error& error) {
    const std::string& name = operation.options.name;
    operation.error = std::make_exception_ptr(
        Error(cat(operation.title(), name.empty() ? "" : ".", name, ": ", error.what())));
  }
}

void GpuExecutor::run(Context& context, std::span<const Batch> batches,
                      const std::function<void(const Batch&)>& finish) {
  std::vector<GpuTransfer> transfers;
  for (const Batch& batch : batches) transfers.emplace_back(batch, hosts_, context.job_ranks);
  std::string problem;
  try {
    for (GpuTransfer& transfer : transfers) allocate_for(transfer);
  } catch (const Error& error) {
    problem = error.what();
  }

  cuda::LaunchTurn::Claim claim(gpus_.turn(), set_);
  std::string refusal = vote(context, transfers, problem, claim);
  for (const Batch& batch : batches) {
    const int slot = batch.first().gpu_slot;
    if (!refusal.empty() || cliques_.contains(slot)) continue;
    GpuRendezvous rendezvous = rendezvous_on_gpus(context, gpus_, gpu_of(batch), buffer_bytes_);
    if (rendezvous.clique) cliques_[slot] = std::move(rendezvous.clique);
    refusal = std::move(rendezvous.refusal);
  }

  for (const GpuTransfer& transfer : transfers) {
    const int slot = transfer.batch.first().gpu_slot;
    if (refusal.empty()) {
      launch(transfer, cliques_.at(slot), context.host.waiter());
      finish(transfer.batch);
    } else {
      refuse(transfer.batch, refusal);
      if (!cliques_.contains(slot)) slots_.free(slot);
    }
  }
}

// A rank that has joined may have used no GPU yet.
int GpuExecutor::gpu_of(const Batch& batch) {
  const Operation& first = batch.first();
  int gpu = first.stands_in ? gpu_of_join_.load() : first.gpu;
  if (gpu == kHost) gpu = hosts_.local().index % gpus_.api()->gpu_count();
  return slots_.gpu_in(first.gpu_slot, gpu);
}

// Before the vote, so that running out of memory fails only these operations.
void GpuExecutor::allocate_for(GpuTransfer& transfer) {
  const int index = gpu_of(transfer.batch);
  const std::shared_ptr<cuda::Gpu> gpu = gpus_.get(index);
  for (const auto& [operation, tensor] : transfer.batch.members) {
    if (operation->stands_in) continue;
    if (operation->gpu != index) throw Error("the GPU changed after an error; submit it again");
    if (!operation->traits().gathers) continue;
    const cuda::OnGpu on_gpu(gpu->api(), index);
    gpu->allocate(operation->outputs[tensor], gpu->stream());
  }
  if (!transfer.is_adasum()) return;
  const cuda::OnGpu on_gpu(gpu->api(), index);
  transfer.scratch = {nullptr, DType::kUInt8, {std::int64_t(adasum_scratch_bytes(transfer))}};
  gpu->allocate(transfer.scratch, gpu->stream());
}

// Settles what only each rank knows: whether it has its turn, whether it has a problem, and which
// tensors it can give to NCCL in place. Returns with the turn, or else with the problem.
std::string GpuExecutor::vote(Context& context, std::span<GpuTransfer> transfers,
                              const std::string& problem, cuda::LaunchTurn::Claim& claim) const {
  enum Question : std::size_t { kHasTurn, kIsWell, kFirstTensor };
  const auto is_asked_about = [&](const Batch& batch, const Member& member) {
    return batch.members.size() == 1 || member.bytes() >= buffer_bytes_ / kLargeTensorsPerBuffer;
  };
  std::vector<std::uint8_t> ballot{0, problem.empty()};
  for (const GpuTransfer& transfer : transfers) {
    for (const Member& member : transfer.batch.members) {
      if (is_asked_about(transfer.batch, member))
        ballot.push_back(transfer.allows_in_place(member));
    }
  }
  while (true) {
    ballot[kHasTurn] = claim.try_take();
    allreduce_values(context, ReduceOp::kMin, std::span(ballot));
    if (ballot[kIsWell] == 0) return share_problems(context, problem);
    if (ballot[kHasTurn] != 0) break;
    claim.give_back();
    std::this_thread::sleep_for(kBetweenVotes);
  }
  std::size_t answer = kFirstTensor;
  for (GpuTransfer& transfer : transfers) {
    for (const Member& member : transfer.batch.members) {
      const bool in_place = is_asked_about(transfer.batch, member) && ballot[answer++] != 0;
      (in_place ? transfer.in_place : transfer.fused).push_back(&member);
    }
  }
  return {};
}

void GpuExecutor::launch(const GpuTransfer& transfer, const std::shared_ptr<cuda::Clique>& clique,
                         Waiter& waiter) {
  const Batch& batch = transfer.batch;
  cuda::Watchdog& watchdog = gpus_.watchdog();
  waiter.until([&] { return watchdog.has_room(); }, {.network = true});
  observer_.on_transfer_begin();
  cuda::Gpu& gpu = clique->gpu();
  const cuda::OnGpu on_gpu(gpu.api(), gpu.index());
  const NvtxRange range(gpu.api(), batch);

  const auto work = std::make_shared<cuda::Launch>();
  cuda::Watchdog::Ticket ticket{work, clique, {}, observer_.on_gpu_launch(batch, gpu.index())};
  for (const Member& member : batch.members) {
    ticket.owners.insert(ticket.owners.end(), {member.input().owner, member.output().owner});
    if (member.operation->ordering) member.operation->ordering->launched(work);
  }
  const bool timed = bool(ticket.report);
  try {
    for (const Member& member : batch.members) {
      if (member.operation->ordering) member.operation->ordering->follow_callers();
    }
    if (timed) work->begin = gpu.record(gpu.stream(), true);
    launch_transfer(transfer, *clique, waiter);
    work->end = gpu.record(gpu.stream(), timed);
  } catch (const std::exception& error) {
    // Some of the work may be on the stream, and after the abort no more can come.
    watchdog.fail(error.what());
    cuda::clean_up_on(gpu.api(), gpu.index(), [&] { work->end = gpu.record(gpu.stream()); });
    watchdog.watch(std::move(ticket));
    throw;
  }
  watchdog.watch(std::move(ticket));
}

void GpuExecutor::close() {
  const std::lock_guard lock(closing_mutex_);
  if (cliques_.empty()) return;
  gpus_.watchdog().drain();
  for (const auto& [slot, clique] : std::exchange(cliques_, {})) {
    if (!gpus_.watchdog().has_failed()) clique->close();
  }
}

}  // namespace ringfuse

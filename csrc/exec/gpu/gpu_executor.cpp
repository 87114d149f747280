#include "exec/gpu/gpu_executor.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "collectives/collectives.h"
#include "core/strided.h"
#include "core/text.h"
#include "cuda/sequence.h"
#include "exec/gpu/gpu_rendezvous.h"

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBetweenVotes = 20us;
// From this share of the buffer up, an NCCL call of its own costs a tensor less than two copies.
constexpr std::size_t kLargeTensorsPerBuffer = 4;

// The places on a ballot. A round's has only the first two.
enum Question : std::uint8_t { kHasEvenTurn, kHasOddTurn, kIsWell, kAnswersRecalls, kFirstTensor };

Question turn_of(const cuda::LaunchTurn::Claim& claim) {
  return claim.is_odd() ? kHasOddTurn : kHasEvenTurn;
}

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

template <class Predicate>
bool all_tensors(const Operation& operation, Predicate predicate) {
  return std::ranges::all_of(operation.inputs, predicate) &&
         std::ranges::all_of(operation.outputs, predicate);
}

void refuse(const Batch& batch, const std::string& why) {
  for (const Member& member : batch.members) {
    member.operation->error =
        std::make_exception_ptr(Error(member.operation->label() + ": " + why));
  }
}

std::string label_of(const Batch& batch) {
  const std::size_t others = batch.members.size() - 1;
  return batch.first().label() + (others == 0 ? "" : " and " + std::to_string(others) + " more");
}

// If the batch is all one blocking call's.
std::optional<Stream> stream_of_blocked_caller(const Batch& batch) {
  const Operation& first = batch.first();
  // What is allocated before a vote belongs to the GPU's own stream.
  if (first.needs_vote || &first != batch.members.back().operation.get()) return std::nullopt;
  return first.ordering->stream_of_blocked_caller();
}

class NvtxRange {
 public:
  NvtxRange(cuda::Api& api, const std::string& label) : api_(api) {
    api_.begin_range("ringfuse " + label);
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
    : gpus_(gpus), hosts_(hosts), set_(set), settings_(settings), observer_(observer) {}

void GpuExecutor::order(Operation& operation) {
  if (operation.error) return;
  try {
    const std::shared_ptr<cuda::Gpu> gpu = gpus_.get(operation.gpu);
    const cuda::OnGpu on_gpu(gpu->api(), gpu->index());
    operation.ordering = std::make_shared<cuda::Ordering>(
        gpu, streams_of(operation), all_tensors(operation, &TensorView::stream_ordered),
        observer_.listening());
  } catch (const Error& error) {
    const std::string& name = operation.options.name;
    operation.error = std::make_exception_ptr(
        Error(cat(operation.title(), name.empty() ? "" : ".", name, ": ", error.what())));
  }
}

void GpuExecutor::admit(Operation& operation) {
  if (operation.kind == Kind::kJoin) {
    gpu_of_join_ = std::exchange(operation.gpu, kHost);
    return;
  }
  operation.gpu_slot = slots_.slot_of(operation.gpu);
  order(operation);
  if (operation.error) return;
  const KindTraits& traits = operation.traits();
  operation.needs_vote = (set_ != 0 && !makes_promises_) ||
                         !slots_.has_launched(operation.gpu_slot) || operation.rows_may_differ() ||
                         operation.options.op == ReduceOp::kAdasum ||
                         !all_tensors(operation, is_dense);
  operation.urgent = operation.options.bucket || operation.even || traits.has_splits ||
                     std::ranges::all_of(operation.inputs, [&](const TensorView& input) {
                       return is_large(input.bytes());
                     });
}

bool GpuExecutor::is_large(std::size_t bytes) const {
  return bytes >= settings_.gpu_buffer_bytes / kLargeTensorsPerBuffer;
}

bool GpuExecutor::may_go_in_place(const Batch& batch, const Member& member) const {
  return batch.members.size() == 1 || is_large(member.bytes());
}

Ballot GpuExecutor::promise_turn(std::function<void()> recall) {
  promise_ = std::make_unique<cuda::LaunchTurn::Claim>(gpus_.turn(), set_);
  if (promise_->try_promise(std::move(recall))) return Ballot().set(turn_of(*promise_));
  withdraw_promise();
  return {};
}

void GpuExecutor::run(Context& context, std::span<const Batch> batches,
                      const std::function<void(const Batch&)>& finish) {
  Waiter& waiter = context.host.waiter();
  std::vector<GpuTransfer> transfers;
  std::vector<std::uint8_t> in_place;  // Of each member that may go so.
  bool needs_vote = set_ != 0 && !promise_;
  for (const Batch& batch : batches) {
    const GpuTransfer& transfer = transfers.emplace_back(batch, hosts_, context.job_ranks);
    for (const Member& member : batch.members) {
      needs_vote |= member.operation->needs_vote;
      if (may_go_in_place(batch, member)) in_place.push_back(transfer.allows_in_place(member));
    }
  }

  const auto claim = promise_ ? std::move(promise_)
                              : std::make_unique<cuda::LaunchTurn::Claim>(gpus_.turn(), set_);
  if (set_ == 0) waiter.until([&] { return claim->try_take(); }, {.polls = true});
  const std::string refusal = needs_vote ? prepare(context, transfers, in_place, *claim) : "";
  if (refusal.empty()) waiter.rely_on_round();

  auto answer = in_place.begin();
  for (GpuTransfer& transfer : transfers) {
    const Batch& batch = transfer.batch;
    const int slot = batch.first().gpu_slot;
    if (!refusal.empty()) {
      refuse(batch, refusal);
      if (!cliques_.contains(slot)) slots_.free(slot);
      continue;
    }
    for (const Member& member : batch.members) {
      const bool goes_in_place = may_go_in_place(batch, member) && *answer++ != 0;
      (goes_in_place ? transfer.in_place : transfer.fused).push_back(&member);
    }
    launch(transfer, cliques_.at(slot), waiter);
    if (needs_vote) slots_.note_launch(slot);
    finish(batch);
  }
}

// Allocates, votes and connects. Returns why all ranks refuse the transfers, or "".
std::string GpuExecutor::prepare(Context& context, std::span<GpuTransfer> transfers,
                                 std::span<std::uint8_t> in_place, cuda::LaunchTurn::Claim& claim) {
  std::string problem;
  try {
    for (GpuTransfer& transfer : transfers) allocate_for(transfer);
  } catch (const Error& error) {
    problem = error.what();
  }
  std::string refusal = vote(context, problem, in_place, claim);
  for (const GpuTransfer& transfer : transfers) {
    const int slot = transfer.batch.first().gpu_slot;
    if (!refusal.empty() || cliques_.contains(slot)) continue;
    GpuRendezvous met = rendezvous_on_gpus(context, gpus_, gpu_of(transfer.batch), settings_);
    if (met.clique) cliques_[slot] = std::move(met.clique);
    refusal = std::move(met.refusal);
  }
  return refusal;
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
    if (!operation->has_results) continue;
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
std::string GpuExecutor::vote(Context& context, const std::string& problem,
                              std::span<std::uint8_t> in_place, cuda::LaunchTurn::Claim& claim) {
  const bool answers_recalls =
      context.topology.host_count() == 1 || context.transport.allows_background_thread();
  std::vector<std::uint8_t> ballot{0, 0, problem.empty(), answers_recalls};
  ballot.insert(ballot.end(), in_place.begin(), in_place.end());
  while (true) {
    if (claim.try_take()) ballot[turn_of(claim)] = 1;
    allreduce_values(context, ReduceOp::kMin, std::span(ballot));
    if (ballot[kIsWell] == 0) return share_problems(context, problem);
    if (ballot[kHasEvenTurn] != 0 || ballot[kHasOddTurn] != 0) break;
    claim.give_back();
    std::this_thread::sleep_for(kBetweenVotes);
  }
  makes_promises_ = set_ != 0 && ballot[kAnswersRecalls] != 0;
  std::copy(ballot.begin() + kFirstTensor, ballot.end(), in_place.begin());
  return {};
}

void GpuExecutor::launch(GpuTransfer& transfer, const std::shared_ptr<cuda::Clique>& clique,
                         Waiter& waiter) {
  const Batch& batch = transfer.batch;
  cuda::Watchdog& watchdog = gpus_.watchdog();
  waiter.until([&] { return watchdog.has_room(); }, {.polls = true});
  if (!batch.first().traits().is_message) observer_.on_transfer_begin();
  cuda::Gpu& gpu = clique->gpu();
  const cuda::OnGpu on_gpu(gpu.api(), gpu.index());
  Stream stream = transfer.stream = stream_of_blocked_caller(batch).value_or(gpu.stream());
  const auto work = std::make_shared<cuda::Launch>(stream);
  cuda::Watchdog::Ticket ticket{label_of(batch), work, clique,
                                observer_.on_gpu_launch(batch, gpu.index())};
  const NvtxRange range(gpu.api(), ticket.label);
  for (const Member& member : batch.members) {
    cuda::Ordering* ordering = member.operation->ordering.get();
    if (ordering == nullptr) continue;
    ticket.owners.push_back(ordering->launched(work, member.input(), member.output()));
  }
  const bool timed = bool(ticket.report);
  try {
    const cuda::Watchdog::InNccl in_nccl(watchdog, ticket.label);
    gpu.follow_last_launch(stream);
    for (const Member& member : batch.members) {
      if (!member.operation->ordering) continue;
      member.operation->ordering->follow_callers(stream);
      work->ready = member.operation->ordering->ready();
    }
    if (timed) work->begin = gpu.record(stream, true);
    launch_transfer(transfer, *clique);
    work->end = gpu.record(stream, timed);
    gpu.note_launch(stream, work->end);
  } catch (const std::exception& error) {
    // Some of the work may be on the stream, and after the abort no more can come.
    watchdog.fail(error.what());
    cuda::clean_up_on(gpu.api(), gpu.index(), [&] { work->end = gpu.record(stream); });
    watchdog.watch(std::move(ticket));
    throw;
  }
  watchdog.watch(std::move(ticket));
}

bool GpuExecutor::name_pair(const Operation& send, int peers_gpu, cuda::CommId& id) {
  if (pairs_.contains({send.peer, send.gpu, peers_gpu})) return false;
  try {
    const cuda::OnGpu on_gpu(*gpus_.api(), send.gpu);
    id = gpus_.api()->create_comm_id();
  } catch (const Error& error) {
    gpus_.watchdog().fail(error.what());
  }
  return true;
}

void GpuExecutor::launch_message(const OperationPtr& operation, int peers_gpu, bool in_place,
                                 const cuda::CommId& id, Waiter& waiter) {
  const int own_place = hosts_.rank() < operation->peer ? 0 : 1;
  const Topology pair(own_place, std::array{0, 1});
  const Batch batch{{{operation, 0}}, operation->inputs[0].bytes()};
  GpuTransfer transfer(batch, pair, {});
  transfer.root = 1 - own_place;
  (in_place ? transfer.in_place : transfer.fused).push_back(batch.members.data());
  try {
    if (gpus_.watchdog().has_failed()) throw Error("the job has failed");
    std::shared_ptr<cuda::Clique>& clique = pairs_[{operation->peer, operation->gpu, peers_gpu}];
    if (!clique) {
      const cuda::OnGpu on_gpu(*gpus_.api(), operation->gpu);
      clique = std::make_shared<cuda::Clique>(gpus_.get(operation->gpu), settings_);
      gpus_.watchdog().guard(clique);
      const cuda::Watchdog::InNccl in_nccl(gpus_.watchdog(), operation->label());
      clique->connect(id, 2, own_place, waiter);
    }
    launch(transfer, clique, waiter);
  } catch (const Error& error) {
    gpus_.watchdog().fail(error.what());
    operation->error = std::make_exception_ptr(
        ShutdownError(operation->label() + ": " + shut_down_because(error.what())));
  }
}

void GpuExecutor::close(Interrupter* interrupter) {
  const std::lock_guard lock(closing_mutex_);
  if (cliques_.empty() && pairs_.empty()) return;
  gpus_.watchdog().drain(interrupter);
  const auto close_all = [&](const auto& cliques) {
    for (const auto& [key, clique] : cliques) {
      if (clique && !gpus_.watchdog().has_failed()) clique->close();
    }
  };
  close_all(std::exchange(cliques_, {}));
  close_all(std::exchange(pairs_, {}));
}

}  // namespace ringfuse

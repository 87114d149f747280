#include "exec/executor.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "collectives/calibrate.h"
#include "collectives/collectives.h"
#include "core/text.h"
#include "exec/host_transfer.h"

namespace ringfuse {
namespace {

bool may_ride_header(const Operation& operation) {
  return operation.kind == Kind::kAllreduce && operation.options.op != ReduceOp::kAdasum &&
         operation.gpu == kHost && !operation.inputs.empty() && !operation.error;
}

// The first size that does not travel in a header.
std::size_t header_limit_for(const Context& context) {
  const auto fits = [&](std::size_t bytes) {
    if (context.topology.host_count() > 1) return HostSums::suits(context, bytes);
    return choose_allreduce(context, {}, bytes).algorithm == Algorithm::kOneShot;
  };
  std::size_t bytes = 0;
  while (bytes <= kHeaderPayloadBytes && fits(bytes)) bytes += kApart;
  return bytes == 0 ? 0 : bytes - kApart + 1;
}

// The peers go ahead, so what does not fit the caller's output needs somewhere else to go.
void set_output_aside(Operation& operation, const std::vector<std::int64_t>& expected) {
  const std::string room =
      expected.empty() ? std::to_string(operation.outputs[0].shape[0]) : format_shape(expected);
  operation.own_error = std::make_exception_ptr(std::invalid_argument(
      cat(operation.label(), ": the ranks sent ", format_shape(operation.rows_by_rank[0]),
          " rows, but the output is for ", room)));
  operation.outputs.clear();
  operation.has_results = true;
}

}  // namespace

Executor::Executor(Context& context, GpuExecutor& gpu, const Settings& settings, Observer& observer,
                   Complete complete)
    : context_(context),
      gpu_(gpu),
      fusion_threshold_(settings.fusion_threshold),
      spans_hosts_(context.topology.host_count() > 1),
      measures_link_(settings.lanes == 0),
      observer_(observer),
      complete_(std::move(complete)),
      header_limit_(header_limit_for(context)) {
  if (!measures_link_) context.pacing = {settings.message_bytes, settings.lanes};
}

void Executor::tune() {
  calibrate(context_);
  header_limit_ = header_limit_for(context_);
}

bool Executor::plan_for_header(std::vector<OperationPtr>& operations) {
  std::size_t bytes = 0;
  for (const OperationPtr& operation : operations) {
    if (!may_ride_header(*operation)) return false;
    for (const TensorView& input : operation->inputs) bytes += input.bytes();
    if (bytes >= header_limit_) return false;
  }
  sort_by_key(operations);
  plan_batches(operations, fusion_threshold_, batches_);
  return batches_.size() == 1 && !(spans_hosts_ && batches_[0].codec()) &&
         fits_header(bytes, batches_[0].reduction(context_.topology.size()));
}

Payload Executor::pack_into_header(const Rounds& rounds) {
  const Fused input = inputs_of(batches_[0]);
  input.gather(input.all(), rounds.next_payload(input.bytes()));
  return {batches_[0].reduction(context_.topology.size()), input.count()};
}

void Executor::run_from_headers(Rounds& rounds) {
  const Batch& batch = batches_[0];
  observer_.on_transfer_begin();
  const Fused output = outputs_of(batch);
  std::byte* spare = context_.spare();
  rounds.reduce_payloads(inputs_of(batch).read(output.all(), spare),
                         output.prepare(output.all(), spare));
  output.commit(output.all(), spare);
  const Topology& topology = context_.topology;
  const std::size_t sums_sent = rounds.polls_network() ? topology.host_count() - 1 : 0;
  finish(batch, spans_hosts_ ? Route{Algorithm::kWithDigest, topology.largest_host() > 1,
                                     sums_sent * output.bytes()}
                             : Route{Algorithm::kWithHeader});
  batches_.clear();
}

void Executor::run(std::vector<OperationPtr>& operations) {
  sort_by_key(operations);
  shape_outputs(operations);
  plan_batches(operations, fusion_threshold_, batches_);
  run_on_gpus();
  for (const Batch& batch : batches_) {
    observer_.on_transfer_begin();
    for (const auto& [operation, index] : batch.members) {
      TensorView& output = operation->outputs[index];
      if (operation->has_results) output = TensorView::allocate(output.dtype, output.shape);
    }
    finish(batch, transfer(batch));
  }
  batches_.clear();
  // What remains moves nothing: failures, empty groups, barriers and joins, which thus come last.
  for (const OperationPtr& operation : operations) {
    if (operation->kind == Kind::kJoin) {
      find_last_to_join(*operation);
      quantizer_.begin_epoch();
    }
    if (!operation->done) complete_(operation);
  }
}

Route Executor::transfer(const Batch& batch) {
  if (!spans_hosts_) return transfer_on_host(context_, batch);
  context_.traffic = {};
  const TimePoint start = Clock::now();
  const std::optional<Codec> codec = batch.codec();
  Route route =
      codec ? quantizer_.transfer(context_, batch, *codec) : transfer_on_host(context_, batch);
  route.wire_bytes = context_.traffic.sent;
  if (codec) context_.traffic.received = 0;  // Coded messages may not fill their buffers.
  if (measures_link_ && !batch.first().traits().has_splits) {
    link_meter_.note(context_, batch.bytes, context_.traffic, Clock::now() - start);
  }
  return route;
}

// First, since the GPUs then work while the host does. Takes their batches out.
void Executor::run_on_gpus() {
  const auto on_host = [](const Batch& batch) { return batch.first().gpu_slot == kHost; };
  if (std::all_of(batches_.begin(), batches_.end(), on_host)) return gpu_.withdraw_promise();
  const auto first = std::stable_partition(batches_.begin(), batches_.end(), on_host);
  gpu_.run(context_, {first, batches_.end()},
           [this](const Batch& batch) { finish(batch, {Algorithm::kNccl}); });
  batches_.erase(first, batches_.end());
}

// Row counts may differ between ranks, so they travel after agreement.
void Executor::shape_outputs(std::span<const OperationPtr> operations) {
  std::vector<Operation*> shaped;
  std::vector<std::int64_t> own;
  for (const OperationPtr& operation : operations) {
    if (!operation->rows_may_differ() || operation->error) continue;
    if (operation->even_split >= 0) {
      operation->rows_by_rank = {operation->splits};
      operation->longest_split = operation->even_split;
      continue;
    }
    shaped.push_back(operation.get());
    own.insert(own.end(), operation->splits.begin(), operation->splits.end());
    if (operation->traits().has_splits) continue;
    for (const TensorView& input : operation->inputs) own.push_back(input.shape[0]);
  }
  if (own.empty()) return;

  const std::vector<std::int64_t> all = exchange_numbers(context_, own);
  const std::size_t ranks = context_.topology.size();
  std::size_t at = 0;
  for (Operation* operation : shaped) {
    const bool scatters = operation->traits().scatters;
    const std::size_t width = scatters ? ranks : 1;
    const std::vector<std::vector<std::int64_t>> expected =
        std::exchange(operation->rows_by_rank, {});
    for (const TensorView& input : operation->inputs) {
      std::vector<std::int64_t>& rows = operation->rows_by_rank.emplace_back();
      rows.reserve(ranks);
      for (std::size_t rank = 0; rank < ranks; ++rank) {
        const auto counts = std::span(all).subspan(rank * own.size() + at, width);
        rows.push_back(counts[scatters ? context_.topology.rank() : 0]);
        operation->longest_split =
            std::max(operation->longest_split, *std::max_element(counts.begin(), counts.end()));
      }
      at += width;
      const std::int64_t total = std::reduce(rows.begin(), rows.end());
      if (!operation->has_results) {
        if (expected[0].empty() ? total == operation->outputs[0].shape[0] : rows == expected[0]) {
          continue;
        }
        set_output_aside(*operation, expected[0]);
      }
      operation->outputs.push_back({nullptr, input.dtype, input.shape});
      operation->outputs.back().shape[0] = total;
    }
  }
}

// Of the ranks that joined in this round, it is the one that has waited least.
void Executor::find_last_to_join(Operation& join) {
  std::vector<std::int64_t> waits(context_.topology.size());
  waits[context_.topology.rank()] =
      (join.joined_at == TimePoint() ? Duration::max() : Clock::now() - join.joined_at).count();
  allreduce_values(context_, ReduceOp::kMax, std::span(waits));
  join.last_to_join =
      context_.job_ranks[std::min_element(waits.begin(), waits.end()) - waits.begin()];
}

void Executor::finish(const Batch& batch, Route route) {
  observer_.on_transfer_end(batch, route);
  for (const auto& [operation, index] : batch.members) {
    if (++operation->finished_tensors < operation->outputs.size()) continue;
    if (operation->own_error) operation->error = operation->own_error;
    complete_(operation);
  }
}

}  // namespace ringfuse

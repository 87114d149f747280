#include "engine/driver.h"

#include "core/text.h"
#include "kernels/copy.h"

namespace ringfuse {
namespace {

// Ranks reach a bucket milliseconds apart, and each look at the network meanwhile interrupts the
// program.
constexpr Duration kAgreementSlack = std::chrono::microseconds(500);

CostModel assumed_costs(const GroupContext& group) {
  CostModel costs;
  // Only within one host are the ranks sure to agree on it.
  if (group.topology.host_count() == 1 && group.crowded()) {
    costs.barrier = CostModel::kCrowdedBarrier;
    costs.host_slice_bytes = kWindowBytes;
  }
  return costs;
}

}  // namespace

Driver::Driver(const GroupContext& group, HostGroup& host, GpuExecutor& gpu,
               const JobServices& services, Observer& observer, Executor::Complete complete,
               Recall recall)
    : context_{*group.transport,
               group.topology,
               host,
               group.job_ranks,
               services.settings.force_ring,
               HeapView(services.heap),
               assumed_costs(group)},
      observer_(observer),
      gpu_(gpu),
      recall_(std::move(recall)),
      rounds_(context_),
      readiness_(context_),
      executor_(context_, gpu, services.settings, observer, std::move(complete)),
      log_{services.settings.log_level, group.job_rank()},
      slack_(group.has_spare_cores() || !rounds_.polls_network() ? Duration() : kAgreementSlack),
      wants_tuning_(services.settings.autotune) {}

bool Driver::await_next_round(const std::function<bool()>& stop, TimePoint deadline) {
  Waiter& waiter = context_.host.waiter();
  waiter.enter_round(rounds_.number() + 1);
  return waiter.until([&] { return stop() || rounds_.next_has_begun(); },
                      {.peer = kAnyPeer,
                       .network = rounds_.polls_network(),
                       .slack = slack_,
                       .between_transfers = true,
                       .deadline = deadline});
}

void Driver::take(std::vector<OperationPtr>& submitted) {
  if (!readiness_.waits_for_peers()) observer_.on_wait_begin();
  readiness_.add(submitted);
  // Equal digests imply equal readiness tables, so every rank then made the same choice here.
  packed_in_header_ = !readiness_.waits_for_peers() && !readiness_.peers_wait() &&
                      executor_.plan_for_header(readiness_.fresh());
}

Ballot Driver::cast_ballot() {
  if (!gpu_.makes_promises() || !readiness_.has_launch_without_vote()) return {};
  return gpu_.promise_turn([this, round = rounds_.number() + 1] { recall_(round); });
}

void Driver::publish(std::vector<OperationPtr>& submitted) {
  take(submitted);
  // A batch for the header is all on the CPU, so every promise reaches `Executor::run`.
  rounds_.publish(readiness_.digest(),
                  packed_in_header_ ? executor_.pack_into_header(rounds_) : Payload(),
                  cast_ballot());
  context_.host.waiter().enter_round(rounds_.number());
}

bool Driver::can_try_at_once(const AllreduceCall& call) const {
  return call.is_plain() && !busy() && !peers_wait() && !wants_tuning_ && !observer_.listening();
}

bool Driver::try_at_once(const AllreduceCall& call, std::uint64_t key) {
  const auto& [input, output, options] = call;
  const std::uint64_t signature =
      signature_of(key, AllreduceCall::kDescriptor, options, {&input, 1}, false);
  const Payload payload{reduction_for(options, input.dtype, context_.topology.size()),
                        input.count()};
  const std::size_t bytes = payload.bytes();
  if (!executor_.fits_header(bytes, payload.reduction)) {
    rounds_.publish({key, signature});  // Local ranks read it while the `Operation` is made.
    return false;
  }
  const auto* own = static_cast<const std::byte*>(input.data);
  copy_bytes(rounds_.next_payload(bytes), own, bytes);
  rounds_.publish({key, signature}, payload);
  if (!rounds_.try_conclude_unanimously()) return false;
  rounds_.reduce_payloads(own, static_cast<std::byte*>(output.data));
  finished_round_ = rounds_.number();
  return true;
}

void Driver::adopt(std::vector<OperationPtr>& submitted) {
  take(submitted);
  context_.host.waiter().enter_round(rounds_.number());
}

bool Driver::finish_round(const std::function<bool()>& stop, TimePoint deadline) {
  while (!rounds_.try_conclude()) {
    const int peer = rounds_.awaited_peer();
    const std::uint64_t hops = rounds_.hops();  // After each, the wait polls often again.
    const bool in_time = context_.host.waiter().until(
        [&] {
          return rounds_.try_conclude() || rounds_.awaited_peer() != peer ||
                 rounds_.hops() != hops || stop();
        },
        {.peer = peer,
         .network = peer == kNoPeer,
         .slack = peer == kNoPeer ? slack_ : Duration(),
         .between_transfers = true,
         .deadline = deadline,
         .before_sleep = [this] { rounds_.summon_late_peers(); }});
    if (!rounds_.open()) break;
    if (!in_time || stop()) return false;
  }
  run_round();
  return true;
}

void Driver::run_round() {
  if (rounds_.passed().none()) gpu_.withdraw_promise();
  if (std::exchange(wants_tuning_, false)) tune();
  if (rounds_.unanimous()) {
    readiness_.take_all(ready_);
  } else {
    readiness_.reconcile(ready_);
  }
  for (const OperationPtr& operation : ready_) {
    operation->agreed.store(true, std::memory_order_relaxed);
  }
  observer_.on_agreement(rounds_.number(), ready_);
  if (rounds_.unanimous() && packed_in_header_) {
    executor_.run_from_headers(rounds_);
  } else {
    executor_.run(ready_);
  }
  ready_.clear();
  finished_round_ = rounds_.number();
  if (readiness_.waits_for_peers()) observer_.on_wait_begin();
}

void Driver::tune() {
  executor_.tune();
  if (context_.topology.rank() != 0 || context_.topology.size() == 1) return;
  const CostModel& costs = context_.costs;
  const std::string among = cat("among ", context_.topology.size(), " ranks");
  if (context_.topology.host_count() == 1) {
    log_(LogLevel::kInfo, "autotune: a barrier ", among, " takes ", costs.barrier,
         " us, and memory gives ", 1e-3 / costs.host_byte, " GB/s; an owner reduces up to ",
         costs.host_slice_bytes, " bytes between barriers");
  } else {
    log_(LogLevel::kInfo, "autotune: a message ", among, " takes ", costs.message,
         " us, and the network gives ", 1e-3 / costs.network_byte, " GB/s");
  }
}

std::vector<OperationPtr> Driver::abandon() {
  rounds_.abandon();
  gpu_.withdraw_promise();
  readiness_.take_all(ready_);
  std::erase_if(ready_, [](const OperationPtr& operation) { return operation->done.load(); });
  return std::exchange(ready_, {});
}

}  // namespace ringfuse

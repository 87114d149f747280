#include "engine/driver.h"

namespace ringfuse {

Driver::Driver(const Fabric& fabric, HostGroup& host, GpuExecutor& gpu, const Settings& settings,
               Observer& observer, Executor::Complete complete)
    : context_{*fabric.transport, fabric.topology, host, fabric.job_ranks, settings.force_ring},
      observer_(observer),
      rounds_(context_),
      ledger_(context_),
      executor_(context_, gpu, settings.fusion_threshold, observer, std::move(complete)) {}

bool Driver::await_next_round(const std::function<bool()>& stop, TimePoint deadline) {
  Waiter& waiter = context_.host.waiter();
  waiter.enter_round(rounds_.number() + 1);
  return waiter.until([&] { return stop() || rounds_.next_has_begun(); },
                      {.peer = kAnyPeer,
                       .network = rounds_.polls_network(),
                       .between_transfers = true,
                       .deadline = deadline});
}

void Driver::publish(std::vector<OperationPtr>& submitted) {
  if (!ledger_.waits_for_peers()) observer_.on_wait_begin();
  ledger_.add(submitted);
  // Equal digests imply equal ledgers, so every rank then made the same choice here.
  packed_in_header_ = !ledger_.waits_for_peers() && !ledger_.peers_wait() &&
                      executor_.pack_into_header(ledger_.fresh(), rounds_);
  rounds_.publish(ledger_.digest());
  context_.host.waiter().enter_round(rounds_.number());
}

bool Driver::finish_round(const std::function<bool()>& stop, TimePoint deadline) {
  while (!rounds_.try_conclude()) {
    const int peer = rounds_.awaited_peer();
    const bool in_time = context_.host.waiter().until(
        [&] { return rounds_.try_conclude() || rounds_.awaited_peer() != peer || stop(); },
        {.peer = peer,
         .network = peer == kNoPeer,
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
  if (rounds_.unanimous()) {
    ledger_.take_all(ready_);
  } else {
    ledger_.reconcile(ready_);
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
  if (ledger_.waits_for_peers()) observer_.on_wait_begin();
}

std::vector<OperationPtr> Driver::abandon() {
  rounds_.abandon();
  ledger_.take_all(ready_);
  std::erase_if(ready_, [](const OperationPtr& operation) { return operation->done.load(); });
  return std::exchange(ready_, {});
}

}  // namespace ringfuse

#include "engine/engine.h"

#include <sched.h>

#include <algorithm>
#include <stdexcept>

#include "control/agent_client.h"
#include "core/keep_for_ever.h"
#include "diagnostics/diagnosis.h"
#include "ops/requests.h"

namespace ringfuse {
namespace {

constexpr int kQuickBreaks = 10;
constexpr Duration kTimeForStacks = std::chrono::milliseconds(200);

template <class Wait>
void wait_without_handle(Operation& operation, Wait wait) {
  operation.release_by_program();
  if (operation.ordering) operation.ordering->set_blocked_thread(std::this_thread::get_id());
  try {
    wait();
  } catch (...) {  // From a signal's handler. The operation goes on.
    if (operation.ordering) operation.ordering->set_blocked_thread({});
    operation.abandon();
    throw;
  }
}

}  // namespace

Engine::Engine(GroupContext group, std::shared_ptr<JobServices> services,
               std::unique_ptr<Observer> observer)
    : group_(std::move(group)),
      services_(std::move(services)),
      observer_(std::move(observer)),
      interrupter_(services_->interrupter.get()),
      eager_(group_.topology.host_count() > 1 || group_.has_spare_cores()),
      has_progress_thread_(group_.topology.host_count() > 1
                               ? group_.transport->allows_background_thread()
                               : group_.topology.size() > 1),
      host_(group_.segment, group_.topology.local().index, group_.topology.local().size(), health_,
            group_.crowded()),
      gpu_(services_->gpus, group_.hosts, group_.set, services_->settings, *observer_),
      driver_(std::make_shared<Driver>(
          group_, host_, gpu_, *services_, *observer_, [this](const auto& done) { complete(done); },
          [this](std::uint64_t round) { recall(round); })),
      messenger_(group_, host_, health_, gpu_,
                 [this](const auto& done, auto route) { complete_message(done, route); }),
      control_(services_->control_thread, group_.topology.rank(), group_.job_ranks,
               std::move(group_.links), health_, [this] { hear_news(); }) {
  host_.waiter().listen_to(group_.transport->alarm());
  host_.waiter().report_dozing([this] { control_.announce_dozing(); });
  control_.receive_mail(Mailbox::kWakeUps, [this](auto /*mail*/) { host_.waiter().rouse(); });
  control_.receive_mail(Mailbox::kRecalls, [this](auto mail) { hear_recall(mail); });
  if (group_.set == 0) services_->inspector.start(control_);
  if (has_progress_thread_ && group_.set == 0) start_progress_thread();
  // Last, since no destructor would undo these if a thread could not start.
  services_->claims->count_engines(1);
  services_->rank_state->watch(pending_, group_);
  services_->failures.subscribe(this, [this](const auto& why) { control_.relay_failure(why); });
}

Engine::~Engine() {
  leave();
  services_->failures.unsubscribe(this);
  disconnect();
  services_->rank_state->forget(pending_);
  services_->claims->count_engines(-1);
  if (group_.transport->holds_buffers()) keep_for_ever(driver_);
}

Engine::Lock Engine::enter() {
  if (in_forked_child()) {
    throw Error("a forked child cannot use its parent's communicator; call it from the parent");
  }
  return Lock(mutex_);
}

void Engine::submit(const OperationPtr& operation) {
  if (operation->traits().is_message) {
    admit_message(operation);
    return messenger_.post(operation);
  }
  Lock lock = enter();
  enqueue(lock, operation);
  // The last rank to submit then launches it here, and the others have only the launch left.
  if (can_publish_at_once(*operation)) drive_without_waiting(lock, *operation);
  wake_progress_thread_if_useful(lock);
}

// Only a launch, and only if nothing else could come into its round: that might be a long transfer.
bool Engine::can_publish_at_once(const Operation& operation) {
  return operation.urgent && operation.gpu != kHost && !operation.needs_vote &&
         !has_progress_owner_ && !leaving_ && submitted_.size() == 1 &&
         submitted_[0].get() == &operation && !driver_->busy() &&
         services_->gpus.watchdog().has_room();
}

void Engine::drive_without_waiting(Lock& lock, const Operation& operation) {
  host_.waiter().serve_program(interrupter_);
  drive(
      lock, [&] { return operation.done.load(); }, Clock::now());
}

void Engine::submit_and_wait(const OperationPtr& operation) {
  if (operation->traits().is_message) {
    admit_message(operation);
    return wait_without_handle(*operation, [&] { wait_for_message(*operation, operation); });
  }
  Lock lock = enter();
  enqueue(lock, operation);
  wait_without_handle(*operation, [&] { wait(lock, *operation); });
}

void Engine::allreduce(const AllreduceCall& call) {
  // Holding the mutex keeps other threads from driving progress. That is safe here, because this
  // attempt never sleeps.
  Lock lock = enter();
  bool published = false;
  MemoryClaims::Claim claim;
  if (!has_progress_owner_ && !leaving_ && !ended_ && submitted_.empty() &&
      driver_->can_try_at_once(call) && health_.allows(driver_->published_round() + 1)) {
    std::uint64_t& count = unnamed_counts_[AllreduceCall::kDescriptor.series()];
    const std::string& name = call.options.name;
    const std::uint64_t key = key_of(group_.set, AllreduceCall::kDescriptor, count, name);
    MemoryClaims& claims = *services_->claims;
    const bool needs_claim = !claims.is_idle();
    if (needs_claim) claim = claims.try_claim(call.input, call.output);
    published = names_.is_unused(key) && bool(claim) == needs_claim;
    host_.waiter().serve_program(interrupter_);
    control_.wake_dozers();
    if (published && driver_->try_at_once(call, key)) {
      pending_.note_finished(AllreduceCall::kDescriptor, count, name);
      if (name.empty()) ++count;
      names_.release_completed();
      return;
    }
  }
  TensorView input = call.input;
  TensorView output = call.output;
  const OperationPtr operation = make_reduction(AllreduceCall::kDescriptor, only(input),
                                                only(output), call.options, group_.hosts);
  operation->claim = std::move(claim);  // What is published can no longer be refused.
  enqueue(lock, operation);
  if (published) {
    has_submitted_.store(false, std::memory_order_relaxed);
    driver_->adopt(submitted_);
  }
  wait_without_handle(*operation, [&] { wait(lock, *operation); });
  lock.unlock();
  operation->hand_over();
}

void Engine::require_running() {
  const Lock lock = enter();
  throw_if_ended();
}

void Engine::throw_if_ended() const {
  if (leaving_) throw ShutdownError(shut_down_because(why_left_));
  if (!ended_) return;
  blame_peer();
  throw ShutdownError(ending_);
}

// Before the program hears of the ending, so that the launcher does not take its exit for the
// cause.
void Engine::blame_peer() const {
  const Origin own = control_.origin();
  const Origin origin = own == Origin::kThisRank ? services_->failure_origin.load() : own;
  const std::string& agent = services_->settings.agent;
  if (origin == Origin::kThisRank || agent.empty() || services_->has_blamed_peer.exchange(true)) {
    return;
  }
  report_peer_failure(agent, origin == Origin::kSilentPeer);
}

void Engine::enqueue(Lock& lock, const OperationPtr& operation) {
  std::uint64_t& count = unnamed_counts_[operation->series()];
  operation->engine = weak_from_this();
  while (true) {
    throw_if_ended();
    operation->identify(group_.set, count);
    const OperationPtr in_the_way = claim_memory(*operation);
    if (!in_the_way) break;
    lock.unlock();
    if (const auto engine = in_the_way->engine.lock()) engine->wait(*in_the_way);
    lock.lock();
  }
  const bool named = !operation->options.name.empty();
  if (named) {
    check_name(*operation);
  } else {
    ++count;
  }
  if (operation->gpu != kHost) {
    gpu_.admit(*operation);
  } else {
    operation->urgent = operation->options.bucket && group_.topology.host_count() > 1;
  }
  operation->sign();
  observer_->on_submit(operation);
  if (pending_.add(*operation)) stall_watch_.wake();
  ++calls_;
  if (operation->urgent && urgent_operations_++ == 0) changed_.notify_all();
  if (!named || names_.add(operation)) mark_submitted(operation);
  if (!operation->refused) return;
  wake_progress_thread_if_useful(lock);
  throw std::invalid_argument(operation->error_message());
}

OperationPtr Engine::claim_memory(Operation& operation) {
  if (operation.claim || operation.error || operation.inputs.empty()) return nullptr;
  try {
    return services_->claims->claim(operation);
  } catch (const std::invalid_argument& error) {
    operation.refuse(error.what());
    return nullptr;
  }
}

void Engine::check_name(Operation& operation) {
  if (!names_.is_taken(operation.key)) return;
  const std::string reason = operation.label() +
                             " has the same name as another tensor that is still in flight; "
                             "wait for that one first, or use another name";
  // The program gave these no name, so it has no place of its own to keep.
  if (operation.kind == Kind::kJoin || operation.kind == Kind::kBarrier) {
    throw std::invalid_argument(reason);
  }
  operation.refuse(reason);
}

void Engine::mark_submitted(OperationPtr operation) {
  submitted_for_gpu_ |= operation->gpu != kHost;
  submitted_.push_back(std::move(operation));
  has_submitted_ = true;
  if (driver_wants_submissions_) host_.mine().wait_slot.bell.ring();
}

void Engine::wait(const Operation& operation) {
  if (operation.traits().is_message) return wait_for_message(operation);
  Lock lock = enter();
  wait(lock, operation);
}

template <class Done>
void Engine::wait_until(Lock& lock, Done done, TimePoint limit) {
  ++calls_;
  const Blocked blocked(done() ? nullptr : services_->phase_timer.get());
  const auto finished = [&] { return done() || leaving_; };
  for (int breaks = 0; !done(); ++breaks) {
    // Each break wakes two threads, which a long wait should seldom do.
    const Duration interval = breaks < kQuickBreaks ? kSignalInterval : 4 * kSignalInterval;
    const TimePoint deadline =
        interrupter_ != nullptr ? std::min(Clock::now() + interval, limit) : limit;
    if (!has_progress_owner_ && !leaving_) {
      host_.waiter().serve_program(interrupter_);
      drive(lock, std::ref(finished), deadline);
    } else {
      ++waiters_;
      host_.mine().wait_slot.bell.ring();  // The progress thread hands progress over to us.
      changed_.wait_until(lock, deadline,
                          [&] { return done() || (!has_progress_owner_ && !leaving_); });
      --waiters_;
    }
    if (done() || Clock::now() < deadline) continue;
    if (deadline == limit) break;
    wake_progress_thread_if_useful(lock);  // In case the handler throws.
    lock.unlock();
    interrupter_->handle_signals();
    lock.lock();
  }
  names_.release_completed();
  wake_progress_thread_if_useful(lock);
}

void Engine::wait(Lock& lock, const Operation& operation) {
  const auto done = [&] { return operation.done.load(); };
  wait_until(lock, done, deadline_of_wait());
  if (done()) return;
  lock.unlock();
  if (!operation.agreed) time_out();
  lock.lock();
  wait_until(lock, done, kNever);
}

void Engine::set_timeout(Duration timeout) {
  timeout_ = timeout;
  messenger_.set_timeout(timeout);
}

TimePoint Engine::deadline_of_wait() const {
  const Duration timeout = timeout_;
  return timeout == Duration() ? kNever : Clock::now() + timeout;
}

// The operation cannot stay: if its peers came later, it would write to a tensor that is in use.
void Engine::time_out() {
  if (leaving_) return;
  std::vector<RankSnapshot> snapshots = services_->inspector.collect(kTimeForStacks);
  for (RankSnapshot& snapshot : snapshots) snapshot.ending.clear();  // That was another set's.
  leave(cat("rank ", group_.job_rank(), " gave up at its timeout of ", in_seconds(timeout_),
            " s: ", diagnose(snapshots, {})));
}

void Engine::hurry() {
  Lock lock = enter();
  polled_ = !submitted_.empty();
  wake_progress_thread_if_useful(lock);
}

std::uint64_t Engine::await_completions(std::uint64_t seen, TimePoint limit) {
  Lock lock = enter();
  wait_until(
      lock, [&] { return completions_ > seen || ended_; }, limit);
  return completions_;
}

bool Engine::poll(const Operation& operation) {
  Lock lock = enter();
  if (operation.traits().is_message) {
    lock.unlock();
    return messenger_.poll(operation);
  }
  const bool done = operation.done;
  names_.release_completed();
  if (done) return true;
  polled_ = !submitted_.empty();
  if (has_progress_thread_) {
    wake_progress_thread_if_useful(lock);
    lock.unlock();
    sched_yield();  // A loop of polls must not starve the thread that does the work.
  } else if (!has_progress_owner_ && !leaving_) {
    drive_without_waiting(lock, operation);
  }
  return false;
}

void Engine::drive(Lock& lock, const std::function<bool()>& stop, TimePoint deadline) {
  has_progress_owner_ = true;
  lock.unlock();
  try {
    drive_rounds(stop, deadline);
  } catch (const ShutdownError&) {
    fail_everything();
  } catch (const std::exception& error) {
    fail(error.what());
    fail_everything();
  }
  lock.lock();
  driver_wants_submissions_.store(false, std::memory_order_relaxed);
  has_progress_owner_ = false;
  if (waiters_ > 0 || leaving_) changed_.notify_all();
}

void Engine::drive_rounds(const std::function<bool()>& stop, TimePoint deadline) {
  const auto must_publish = [&] { return has_submitted_ || is_recalled(); };
  while (!stop()) {
    if (!driver_->in_round()) {
      if (!must_publish()) {
        driver_wants_submissions_ = true;
        if (!driver_->await_next_round([&] { return must_publish() || stop(); }, deadline)) return;
        driver_wants_submissions_ = false;
        if (stop()) return;
      }
      if (!health_.allows(driver_->published_round() + 1)) throw ShutdownError(health_.reason());
      {
        const Lock lock(mutex_);
        publishing_.swap(submitted_);
        has_submitted_.store(false, std::memory_order_relaxed);
        polled_ = submitted_for_gpu_ = false;
      }
      control_.wake_dozers();
      driver_->publish(publishing_);
    }
    if (!driver_->finish_round(stop, deadline)) return;
  }
}

void Engine::complete(const OperationPtr& operation) {
  observer_->on_complete(operation);
  if (operation->error && group_.transport->holds_buffers()) {
    for (const TensorView& input : operation->inputs) keep_for_ever(input.owner);
    for (const TensorView& output : operation->outputs) keep_for_ever(output.owner);
  }
  operation->release_by_engine();
  const Lock lock(mutex_);
  if (!operation->options.name.empty() && !operation->stands_in) {
    if (OperationPtr next = names_.complete(*operation)) mark_submitted(std::move(next));
  }
  pending_.remove(*operation);
  if (operation->urgent) --urgent_operations_;
  // The ranks that joined early have submitted fewer.
  if (operation->kind == Kind::kJoin) unnamed_counts_ = {};
  operation->done.store(true, std::memory_order_release);
  completions_.store(completions_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  if (waiters_ > 0) changed_.notify_all();
}

void Engine::hear_news() {
  // Only an abort of all communicators ends a kernel that waits for a rank that has left.
  if (!health_.failed() && host_.waiter().is_stranded()) return abort(health_.cause());
  if (health_.failed()) {
    group_.transport->note_failure();
    services_->inspector.note_ending(health_.cause());
    relay_failure();
  }
  host_.mine().wait_slot.bell.ring();
  messenger_.hear_news();
}

void Engine::relay_failure() {
  if (!services_->failures.reported()) services_->failure_origin = control_.origin();
  services_->failures.report(health_.cause());
}

void Engine::fail_everything() {
  // The control thread may not have got to it, and the program must not hear first.
  if (health_.failed()) relay_failure();
  const bool anything_waits = pending_.seal();
  if (anything_waits || health_.failed()) services_->inspector.note_ending(health_.cause());
  std::vector<OperationPtr> unfinished = driver_->abandon();
  const std::string ending = shut_down_because(explain_ending(anything_waits));
  {
    const Lock lock(mutex_);
    if (!ended_) ending_ = ending;
    ended_ = true;
    unfinished.insert(unfinished.end(), submitted_.begin(), submitted_.end());
    submitted_.clear();
    has_submitted_ = false;
    names_.abandon(unfinished);
  }
  if (!unfinished.empty() && !leaving_) blame_peer();
  for (const OperationPtr& operation : unfinished) {
    // A slower peer may still be writing its part of a sum to this rank's shared tensors.
    if (services_->heap && operation->agreed && operation->kind == Kind::kAllreduce) {
      for (const TensorView& output : operation->outputs) services_->heap->unshare(output);
    }
    operation->error = std::make_exception_ptr(ShutdownError(operation->label() + ": " + ending));
    complete(operation);
  }
  changed_.notify_all();  // Some wait for no operation in particular.
}

std::string Engine::explain_ending(bool anything_waits) {
  std::string cause = health_.cause();
  if (!anything_waits || leaving_ || ended_ || StallWatch::is_verdict(cause)) return cause;
  return services_->inspector.post_mortem(cause);
}

void Engine::fail(const std::string& cause) { control_.announce_failure(cause); }

void Engine::leave(const std::string& reason) {
  Lock lock(mutex_);
  if (leaving_) return;
  leaving_ = true;
  why_left_ = reason.empty() ? "this rank called shutdown" : reason;
  host_.mine().wait_slot.bell.ring();
  host_.mine().progress_bell.ring();
  changed_.notify_all();
  changed_.wait(lock, [&] { return !has_progress_owner_; });
  has_progress_owner_ = true;  // For good.
  lock.unlock();
  if (progress_thread_.joinable()) progress_thread_.join();
  messenger_.close(why_left_);
  if (!reason.empty()) {
    control_.announce_giving_up(driver_->finished_round(), reason);
  } else {
    control_.announce_leave(
        driver_->finished_round(),
        group_.set == 0 ? FailureSnapshots::for_leave(services_->rank_state->snapshot()) : "");
  }
  fail_everything();
}

void Engine::disconnect() {
  gpu_.close(interrupter_);
  if (group_.set == 0) services_->inspector.stop();
  stall_watch_.stop();
  control_.close();
}

}  // namespace ringfuse

// The part of the engine that takes sends and receives. They need no round.
#include <stdexcept>

#include "core/keep_for_ever.h"
#include "engine/engine.h"

namespace ringfuse {

void Engine::admit_message(const OperationPtr& operation) {
  Lock lock = enter();
  if (leaving_) throw_if_ended();
  operation->engine = weak_from_this();
  operation->identify(group_.set, 0);
  operation->key += ++messages_;  // Several of one name may be in flight.
  while (const OperationPtr in_the_way = claim_memory(*operation)) {
    lock.unlock();
    if (const auto engine = in_the_way->engine.lock()) engine->wait(*in_the_way);
    lock.lock();
  }
  if (operation->gpu != kHost) gpu_.order(*operation);
  operation->needs_vote = true;
  operation->throw_if_failed();
  pending_.note_finished(*operation, 0, operation->options.name);
  observer_->on_submit(operation);
}

// Stall reports name it only once a thread waits: a receive may rightly be posted long before.
void Engine::wait_for_message(const Operation& operation, const OperationPtr& to_post) {
  if (in_forked_child()) enter();
  const Blocked blocked(operation.done ? nullptr : services_->phase_timer.get());
  const TimePoint limit = deadline_of_wait();
  const TimePoint first_break = std::min(Clock::now() + kSignalInterval, limit);
  if (to_post ? messenger_.post_and_wait(to_post, first_break)
              : messenger_.wait(operation, first_break)) {
    return;
  }
  const PendingOps::Watched watched(pending_, operation);
  stall_watch_.wake();
  do {
    if (Clock::now() >= limit && !operation.agreed) time_out();
    if (interrupter_ != nullptr) interrupter_->handle_signals();
  } while (!messenger_.wait(operation, Clock::now() + kSignalInterval));
}

void Engine::complete_message(const OperationPtr& operation, std::string_view route) {
  if (!operation->error) observer_->on_message(operation, route);
  observer_->on_complete(operation);
  if (operation->error && !health_.whole() && !leaving_) {
    // The control thread may not have got to it, and the program must not hear first.
    if (health_.failed()) relay_failure();
    blame_peer();
  }
  if (operation->error && group_.transport->holds_buffers()) {
    keep_for_ever(operation->inputs[0].owner);
  }
  operation->release_by_engine();
  operation->done = true;
}

}  // namespace ringfuse

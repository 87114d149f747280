#include <stdexcept>

#include "engine/engine.h"
#include "ringfuse/communicator.h"

namespace ringfuse {
namespace {

void require_result(const Operation& operation, std::size_t index) {
  if (!operation.has_results) {
    throw std::invalid_argument(operation.label() + " has no result: it wrote to its outputs");
  }
  if (index >= operation.outputs.size()) {
    throw std::invalid_argument(operation.label() + " has no result " + std::to_string(index));
  }
}

void order_unless_waited_for(const Operation& operation) {
  if (operation.ordering && !operation.ordering->has_follower()) operation.hand_over();
  operation.throw_if_failed();
}

}  // namespace

Handle::Handle(std::shared_ptr<Operation> operation) : operation_(std::move(operation)) {}

Handle::Handle(const Handle& other) : operation_(other.operation_) {
  if (operation_) ++operation_->other_handles;
}

Handle& Handle::operator=(Handle other) noexcept {
  operation_.swap(other.operation_);
  return *this;
}

Handle::~Handle() {
  if (operation_ && operation_->other_handles-- == 0) operation_->abandon();
}

// An engine completes all its operations before it goes.
bool Handle::poll() const {
  const std::shared_ptr<Engine> engine = operation_->engine.lock();
  const bool done = !engine || engine->poll(*operation_);
  if (done) operation_->release_by_program();
  return done && (!operation_->ordering || operation_->ordering->has_finished());
}

bool Handle::ready() const {
  const bool done = operation_->done;
  if (done) operation_->release_by_program();
  return done;
}

bool Handle::had_all_ranks() const { return ready() && operation_->has_all_ranks; }

void Handle::detach() const { operation_->abandon(); }

void Handle::await_engine() const {
  if (const std::shared_ptr<Engine> engine = operation_->engine.lock()) engine->wait(*operation_);
  operation_->release_by_program();
}

void Handle::wait() const {
  await_engine();
  operation_->hand_over();
}

void Handle::wait(Stream stream) const {
  await_engine();
  operation_->hand_over(stream);
}

void Handle::synchronize() const {
  await_engine();
  if (const auto engine = operation_->ordering ? operation_->engine.lock() : nullptr) {
    const Health always_well;  // A failure ends the wait by way of `has_finished`.
    Waiter waiter(always_well, nullptr);
    const auto finished = [&] { return operation_->ordering->has_finished(); };
    while (!waiter.until(finished, {.polls = true, .deadline = Clock::now() + kSignalInterval})) {
      if (engine->interrupter() != nullptr) engine->interrupter()->handle_signals();
    }
  }
  operation_->hand_over();
}

TensorView Handle::result(std::size_t index) const {
  await_engine();
  order_unless_waited_for(*operation_);
  const cuda::Ordering* ordering = operation_->ordering.get();
  require_result(*operation_, index);
  const TensorView& result = operation_->outputs[index];
  return ordering != nullptr ? ordering->lend(result) : result;
}

std::vector<std::int64_t> Handle::rows_by_rank(std::size_t index) const {
  await_engine();
  operation_->throw_if_failed();
  if (index >= operation_->rows_by_rank.size()) require_result(*operation_, index);
  return operation_->rows_by_rank[index];
}

int Handle::source() const {
  await_engine();
  order_unless_waited_for(*operation_);
  return operation_->sender;
}

void Handle::hurry() const {
  const std::shared_ptr<Engine> engine = operation_->engine.lock();
  if (engine && !operation_->traits().is_message) engine->hurry();
}

}  // namespace ringfuse

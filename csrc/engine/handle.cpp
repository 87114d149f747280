#include <stdexcept>

#include "engine/engine.h"
#include "ringfuse/communicator.h"

namespace ringfuse {
namespace {

void require_result(const Operation& operation, std::size_t index) {
  if (!operation.allocates_outputs()) {
    throw std::invalid_argument(operation.label() + " has no result: it wrote to its outputs");
  }
  if (index >= operation.outputs.size()) {
    throw std::invalid_argument(operation.label() + " has no result " + std::to_string(index));
  }
}

}  // namespace

Handle::Handle(std::weak_ptr<Engine> engine, std::shared_ptr<Operation> operation)
    : engine_(std::move(engine)), operation_(std::move(operation)) {}

// An engine completes all its operations before it goes.
bool Handle::poll() const {
  const std::shared_ptr<Engine> engine = engine_.lock();
  return !engine || engine->poll(*operation_);
}

void Handle::wait() const {
  if (const std::shared_ptr<Engine> engine = engine_.lock()) engine->wait(*operation_);
  operation_->throw_if_failed();
}

TensorView Handle::result(std::size_t index) const {
  wait();
  require_result(*operation_, index);
  return operation_->outputs[index];
}

std::vector<std::int64_t> Handle::rows_by_rank(std::size_t index) const {
  wait();
  require_result(*operation_, index);
  return operation_->rows_by_rank[index];
}

}  // namespace ringfuse

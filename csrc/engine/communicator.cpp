#include "ringfuse/communicator.h"

#include <cstdlib>
#include <mutex>

#include "engine/communicator_factory.h"
#include "engine/engine.h"
#include "engine/timeline_session.h"
#include "transport/launcher.h"

namespace ringfuse {
namespace {

void throw_if_failed(const Operation& operation) {
  if (operation.error) std::rethrow_exception(operation.error);
}

OperationPtr run(Engine& engine, OperationPtr operation) {
  engine.submit_and_wait(operation);
  throw_if_failed(*operation);
  return operation;
}

// Comes before work on the timeline's own channel, which keeps no rounds going and takes no
// signals.
void gather_for_timeline(Engine& engine, const char* call) {
  const OperationPtr barrier = make_barrier(call);
  engine.submit(barrier);
  try {
    engine.wait(*barrier);
  } catch (...) {
    // The barrier would pass in the background, and leave the peers waiting for the rest.
    engine.fail(std::string("it was interrupted in ") + call);
    throw;
  }
  throw_if_failed(*barrier);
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
  throw_if_failed(*operation_);
}

TensorView Handle::result() const {
  wait();
  if (operation_->kind != Kind::kAllgather) {
    throw std::invalid_argument(operation_->label() + " has no result: it wrote to its outputs");
  }
  return operation_->outputs[0];
}

struct Communicator::State {
  State(Fabric fabric, const Settings& settings, std::shared_ptr<Interrupter> interrupter)
      : engine(std::make_shared<Engine>(std::move(fabric), settings, observer,
                                        std::move(interrupter))),
        timeline(*engine, *observer, settings) {}

  std::shared_ptr<TimelineObserver> observer = std::make_shared<TimelineObserver>();
  std::shared_ptr<Engine> engine;
  TimelineSession timeline;
  std::mutex shutdown_mutex;
};

Communicator CommunicatorFactory::make(Fabric fabric, const Settings& settings,
                                       std::shared_ptr<Interrupter> interrupter) {
  return Communicator(
      std::make_unique<Communicator::State>(std::move(fabric), settings, std::move(interrupter)));
}

Communicator Communicator::from_environment(std::shared_ptr<Interrupter> interrupter) {
  const Settings settings = read_settings([](const char* name) { return std::getenv(name); });
  return CommunicatorFactory::make(connect_ranks(open_transport(settings), settings), settings,
                                   std::move(interrupter));
}

Communicator::Communicator(std::unique_ptr<State> state) : state_(std::move(state)) {}

Communicator::Communicator(Communicator&&) noexcept = default;

Communicator::~Communicator() {
  if (!state_) return;
  shutdown();
  // The threads and the locks that a child inherited are its parent's.
  if (state_->engine->in_forked_child()) keep_for_ever(std::move(state_));
}

int Communicator::rank() const { return state_->engine->fabric().topology.rank(); }
int Communicator::size() const { return state_->engine->fabric().topology.size(); }
int Communicator::local_rank() const { return state_->engine->fabric().local_rank; }
int Communicator::local_size() const { return state_->engine->fabric().local_size; }

Handle Communicator::start(std::shared_ptr<Operation> operation) {
  state_->engine->submit(operation);
  return {state_->engine, std::move(operation)};
}

void Communicator::allreduce(TensorView input, TensorView output, AllreduceOptions options) {
  run(*state_->engine, make_allreduce(Kind::kAllreduce, only(std::move(input)),
                                      only(std::move(output)), std::move(options)));
}

Handle Communicator::allreduce_async(TensorView input, TensorView output,
                                     AllreduceOptions options) {
  return start(make_allreduce(Kind::kAllreduce, only(std::move(input)), only(std::move(output)),
                              std::move(options)));
}

void Communicator::grouped_allreduce(std::vector<TensorView> inputs,
                                     std::vector<TensorView> outputs, AllreduceOptions options) {
  run(*state_->engine, make_allreduce(Kind::kGroupedAllreduce, std::move(inputs),
                                      std::move(outputs), std::move(options)));
}

Handle Communicator::grouped_allreduce_async(std::vector<TensorView> inputs,
                                             std::vector<TensorView> outputs,
                                             AllreduceOptions options) {
  return start(make_allreduce(Kind::kGroupedAllreduce, std::move(inputs), std::move(outputs),
                              std::move(options)));
}

void Communicator::broadcast(TensorView input, TensorView output, int root, std::string name) {
  run(*state_->engine,
      make_broadcast(std::move(input), std::move(output), root, size(), std::move(name)));
}

Handle Communicator::broadcast_async(TensorView input, TensorView output, int root,
                                     std::string name) {
  return start(make_broadcast(std::move(input), std::move(output), root, size(), std::move(name)));
}

TensorView Communicator::allgather(TensorView input, std::string name) {
  return run(*state_->engine, make_allgather(std::move(input), std::move(name)))->outputs[0];
}

Handle Communicator::allgather_async(TensorView input, std::string name) {
  return start(make_allgather(std::move(input), std::move(name)));
}

void Communicator::barrier() { run(*state_->engine, make_barrier()); }

Handle Communicator::barrier_async() { return start(make_barrier()); }

void Communicator::start_timeline(const std::string& path, bool mark_cycles) {
  if (path.empty()) throw std::invalid_argument("the timeline's path is empty");
  gather_for_timeline(*state_->engine, "start_timeline");
  state_->timeline.start(path, mark_cycles);
}

void Communicator::stop_timeline() {
  if (!state_->observer->recording()) return;
  gather_for_timeline(*state_->engine, "stop_timeline");
  state_->timeline.stop();
}

void Communicator::begin_span(std::string_view name) {
  if (!state_->engine->in_forked_child()) state_->observer->begin_span(name);
}

void Communicator::end_span() {
  if (!state_->engine->in_forked_child()) state_->observer->end_span();
}

void Communicator::shutdown() {
  if (state_->engine->in_forked_child()) return;
  const std::lock_guard lock(state_->shutdown_mutex);
  state_->engine->leave();
  state_->timeline.stop_or_warn();
  state_->engine->disconnect();
}

}  // namespace ringfuse

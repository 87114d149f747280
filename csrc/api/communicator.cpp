// A communicator's life: its start, its subsets, its timeline and its end.
#include "ringfuse/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>

#include "api/communicator_factory.h"
#include "api/communicator_state.h"
#include "control/agent_client.h"
#include "core/keep_for_ever.h"
#include "ops/requests.h"
#include "tracing/timeline_observer.h"
#include "transport/launcher.h"

namespace ringfuse {
namespace {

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
  barrier->throw_if_failed();
}

// A process's later jobs get trace.2.json and so on, and leave the first one's trace.json alone.
std::string unused_timeline_path(const std::filesystem::path& path) {
  static std::mutex mutex;
  static std::map<std::filesystem::path, int> uses;
  const std::lock_guard lock(mutex);
  return numbered_path(path, path.empty() ? 1 : ++uses[path]);
}

void require_whole_job(const Engine& engine, const char* call) {
  if (engine.group().set == 0) return;
  throw std::invalid_argument(cat("call ", call, " on the whole job, not on a subset"));
}

void check_members(const std::vector<int>& sorted, int rank, int size) {
  if (!std::binary_search(sorted.begin(), sorted.end(), rank)) {
    throw std::invalid_argument(cat("rank ", rank, " is not a member of the subset it asks for"));
  }
  if (sorted.front() < 0 || sorted.back() >= size ||
      std::adjacent_find(sorted.begin(), sorted.end()) != sorted.end()) {
    throw std::invalid_argument(cat("a subset has different ranks from 0 to ", size - 1));
  }
}

}  // namespace

Communicator::State::State(GroupContext group, std::shared_ptr<JobServices> job_services)
    : services(std::move(job_services)) {
  const int set = group.set;
  auto observer = std::make_unique<PhaseTimerObserver>(
      services->phase_timer, set, std::make_unique<TimelineObserver>(services->recorder, set));
  engine = std::make_shared<Engine>(std::move(group), services, std::move(observer));
  if (set == 0) timeline.emplace(*engine, services->recorder, services->settings);
}

Communicator CommunicatorFactory::make(GroupContext group, const Settings& settings,
                                       std::shared_ptr<Interrupter> interrupter,
                                       cuda::ApiLoader load_cuda,
                                       std::shared_ptr<MemoryClaims> claims) {
  auto services = std::make_shared<JobServices>(settings, std::move(interrupter),
                                                std::move(load_cuda), std::move(claims), group);
  return Communicator(std::make_unique<Communicator::State>(std::move(group), std::move(services)));
}

void CommunicatorFactory::attach(Communicator& communicator,
                                 std::shared_ptr<PhaseTimer> phase_timer) {
  communicator.state_->services->phase_timer.set(std::move(phase_timer));
}

std::shared_ptr<RankState> CommunicatorFactory::rank_state_of(Communicator& communicator) {
  return communicator.state_->services->rank_state;
}

bool CommunicatorFactory::ended_by_stall(Communicator& communicator) {
  return StallWatch::is_verdict(communicator.state_->engine->health().cause());
}

void CommunicatorFactory::abort(Communicator& communicator, const std::string& reason) {
  communicator.state_->engine->abort(reason);
}

bool CommunicatorFactory::finish_gpu_work(Communicator& communicator) {
  const Communicator::State& state = *communicator.state_;
  return state.services->gpus.watchdog().finish_work(state.engine->interrupter());
}

void CommunicatorFactory::refuse(Communicator& communicator, std::string_view title,
                                 std::string name, const std::string& reason) {
  const OpDescriptor descriptor = OpDescriptor::titled(title);
  try {
    communicator.state_->engine->submit(make_refusal(descriptor, std::move(name), reason));
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): the caller has its own
  }
}

Communicator CommunicatorFactory::from_environment(std::shared_ptr<Interrupter> interrupter,
                                                   const Membership& membership,
                                                   std::shared_ptr<MemoryClaims> claims) {
  Settings settings = read_settings([](const char* name) { return std::getenv(name); });
  if (settings.secret.empty() && !settings.agent.empty()) {
    settings.secret = fetch_job_secret(settings.agent);
  }
  GroupContext group = connect_ranks(open_transport(settings, membership), settings);
  settings.timeline = unused_timeline_path(settings.timeline);
  return make(std::move(group), settings, std::move(interrupter), cuda::load_api,
              std::move(claims));
}

Communicator Communicator::from_environment(std::shared_ptr<Interrupter> interrupter,
                                            const Membership& membership) {
  return CommunicatorFactory::from_environment(std::move(interrupter), membership,
                                               std::make_shared<MemoryClaims>());
}

Communicator::Communicator(std::unique_ptr<State> state) : state_(std::move(state)) {}

Communicator::Communicator(Communicator&&) noexcept = default;

Communicator::~Communicator() {
  if (!state_) return;
  shutdown();
  // The threads and the locks that a child inherited are its parent's.
  if (state_->engine->in_forked_child()) keep_for_ever(std::move(state_));
}

int Communicator::rank() const { return state_->hosts().rank(); }
int Communicator::size() const { return state_->hosts().size(); }
int Communicator::local_rank() const { return state_->hosts().local().index; }
int Communicator::local_size() const { return state_->hosts().local().size(); }

std::string_view Communicator::transport() const {
  return state_->engine->group().transport->name();
}

bool Communicator::transport_allows_threads() const {
  return state_->engine->group().transport->allows_background_thread();
}

int Communicator::cross_rank() const {
  return state_->hosts().hosts_with_place(local_rank(), state_->hosts().host_of(rank()));
}

int Communicator::cross_size() const {
  return state_->hosts().hosts_with_place(local_rank(), state_->hosts().host_count());
}

bool Communicator::is_homogeneous() const {
  return state_->hosts().smallest_host() == state_->hosts().largest_host();
}

Communicator Communicator::subset(std::vector<int> ranks) {
  Engine& job = *state_->engine;
  require_whole_job(job, "subset");
  std::sort(ranks.begin(), ranks.end());
  check_members(ranks, rank(), size());
  job.require_running();
  const std::lock_guard lock(state_->subsets_mutex);
  try {
    GroupContext group =
        connect_subset(job.group(), ranks, state_->subset_history, state_->services->settings,
                       job.health(), job.interrupter());
    Communicator part(std::make_unique<State>(std::move(group), state_->services));
    std::erase_if(state_->subsets, [](const auto& engine) { return engine.expired(); });
    state_->subsets.push_back(part.state_->engine);
    return part;
  } catch (const Error& error) {
    job.fail(error.what());  // The other members would wait for this rank.
    throw;
  }
}

void Communicator::start_timeline(const std::string& path, bool mark_cycles) {
  require_whole_job(*state_->engine, "start_timeline");
  if (path.empty()) throw std::invalid_argument("the timeline's path is empty");
  gather_for_timeline(*state_->engine, "start_timeline");
  state_->timeline->start(path, mark_cycles);
}

void Communicator::stop_timeline() {
  require_whole_job(*state_->engine, "stop_timeline");
  if (!state_->services->recorder.recording()) return;
  gather_for_timeline(*state_->engine, "stop_timeline");
  state_->services->gpus.watchdog().drain(
      state_->engine->interrupter());  // Their spans come when they end.
  state_->timeline->stop();
}

void Communicator::begin_span(std::string_view name) {
  if (!state_->engine->in_forked_child()) state_->services->recorder.begin_span(name);
}

void Communicator::end_span() {
  if (!state_->engine->in_forked_child()) state_->services->recorder.end_span();
}

void Communicator::shutdown() {
  if (state_->engine->in_forked_child()) return;
  const std::scoped_lock lock(state_->shutdown_mutex, state_->subsets_mutex);
  std::vector<std::shared_ptr<Engine>> engines;
  for (const std::weak_ptr<Engine>& subset : state_->subsets) {
    if (auto engine = subset.lock()) engines.push_back(std::move(engine));
  }
  engines.push_back(state_->engine);
  for (const auto& engine : engines) engine->leave();
  if (state_->timeline) {
    state_->services->gpus.watchdog().drain(state_->engine->interrupter());
    state_->timeline->stop_or_warn();
  }
  for (const auto& engine : engines) engine->disconnect();
}

}  // namespace ringfuse

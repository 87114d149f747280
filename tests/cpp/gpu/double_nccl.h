#pragma once

#include <algorithm>
#include <span>

#include "gpu/double_cuda.h"

namespace ringfuse::test {

// The NCCL half of one rank's double. Its communicators settle after a random number of polls.
class DoubleNccl final : public DoubleCuda {
 public:
  using DoubleCuda::DoubleCuda;

  int nccl_version() override {
    const Lock lock = call("nccl_version", false);
    return me().nccl_version;
  }

  std::string nccl_path() override { return "the double"; }

  void* allocate_for_nccl(std::size_t bytes) override {
    const Lock lock = call("allocate_for_nccl");
    return new_memory(bytes);
  }

  // Like `cudaFree`, it comes after the GPU's work.
  void release_for_nccl(void* memory) noexcept override {
    Lock lock = machine().lock();
    machine().wait_until_still(lock);
    EXPECT_EQ(job_->memory.erase(memory), 1);
  }

  void register_memory(cuda::Comm comm, void* memory, std::size_t bytes) override {
    const Lock lock = call("register_memory");
    usable(comm).registered = {static_cast<std::byte*>(memory), bytes};
  }

  cuda::CommId create_comm_id() override {
    const Lock lock = call("create_comm_id");
    cuda::CommId id{};
    cat(rank_, ' ', me().calls["create_comm_id"]).copy(id.data() + 100, 28);
    return id;
  }

  cuda::Comm create_comm(const cuda::CommId& id, int size, int rank, bool blocking) override {
    const Lock lock = call("create_comm");
    std::shared_ptr<NcclWorld>& world = job_->worlds[id];
    if (!world) world = std::make_shared<NcclWorld>(size);
    EXPECT_TRUE(!blocking && world->size() == size && world->join(rank));
    job_->communicators.insert(rank_);
    comms_.push_back(std::make_shared<CommState>(CommState{world, rank}));
    unsettle(*comms_.back());
    return reinterpret_cast<cuda::Comm>(comms_.back().get());
  }

  bool is_settled(cuda::Comm comm) override {
    Lock lock = call("is_settled");
    CommState& state = state_of(comm);
    if (!me().background_error.empty()) throw Error(me().background_error);
    if (state.polls_left > 0 && state.world->complete() && --state.polls_left == 0) {
      if (state.unlaunched) enqueue(lock, state.stream, std::exchange(state.unlaunched, nullptr));
    }
    return state.polls_left == 0;
  }

  void destroy(cuda::Comm comm) noexcept override {
    Lock lock = machine().lock();
    usable(comm);
    lock.unlock();
    abort(comm);
  }

  void abort(cuda::Comm comm) noexcept override {
    const Lock lock = machine().lock();
    CommState& state = state_of(comm);
    state.aborted = true;
    state.unlaunched = nullptr;
    state.world->withdraw(state.rank);
    job_->communicators.erase(job_->communicators.find(rank_));
    machine().stir();
  }

  void begin_group() override {
    const Lock lock = call("begin_group");
    EXPECT_FALSE(std::exchange(group(), Group{true}).open) << "a group was left open";
  }

  void end_group() override {
    const Group ended = std::exchange(group(), {});
    const Lock lock = call("end_group");
    EXPECT_TRUE(ended.open);
    if (ended.calls.empty()) return;
    CommState& state = *ended.comm;
    unsettle(state);
    state.unlaunched = [&machine = machine(), comm = ended.comm, calls = ended.calls,
                        arrived = false]() mutable {
      if (comm->aborted) return true;
      if (!std::exchange(arrived, true)) {
        for (const NcclCallPtr& each : calls) comm->world->arrive(each, machine.random());
        machine.stir();
      }
      return std::all_of(calls.begin(), calls.end(), [](const auto& each) { return each->done; });
    };
  }

  void allreduce(const void* from, void* to, std::size_t count, cuda::NcclReduction reduction,
                 cuda::Comm comm, Stream stream) override {
    add("allreduce", {Kind::kAllreduce, from, to, count, reduction}, comm, stream);
  }

  void reducescatter(const void* from, void* to, std::size_t count, cuda::NcclReduction reduction,
                     cuda::Comm comm, Stream stream) override {
    add("reducescatter", {Kind::kReducescatter, from, to, count, reduction}, comm, stream);
  }

  void allgather(const void* from, void* to, std::size_t bytes, cuda::Comm comm,
                 Stream stream) override {
    add("allgather", {Kind::kAllgather, from, to, bytes}, comm, stream);
  }

  void broadcast(const void* from, void* to, std::size_t bytes, int root, cuda::Comm comm,
                 Stream stream) override {
    add("broadcast",
        {.kind = Kind::kBroadcast, .from = from, .to = to, .count = bytes, .peer = root}, comm,
        stream);
  }

  void send(const void* from, std::size_t bytes, int peer, cuda::Comm comm,
            Stream stream) override {
    add("send", {.kind = Kind::kSend, .from = from, .count = bytes, .peer = peer}, comm, stream);
  }

  void receive(void* to, std::size_t bytes, int peer, cuda::Comm comm, Stream stream) override {
    add("receive", {.kind = Kind::kReceive, .to = to, .count = bytes, .peer = peer}, comm, stream);
  }

 private:
  using Kind = NcclCall::Kind;

  struct CommState {
    std::shared_ptr<NcclWorld> world;
    int rank;
    int polls_left = 0;
    bool aborted = false;
    std::span<std::byte> registered{};
    Stream stream = nullptr;
    Machine::Task unlaunched = nullptr;
  };

  struct Group {
    bool open = false;
    CommState* comm = nullptr;
    std::vector<NcclCallPtr> calls{};
  };

  static Group& group() {
    static thread_local Group open;
    return open;
  }

  static CommState& state_of(cuda::Comm comm) {
    auto& state = *reinterpret_cast<CommState*>(comm);
    EXPECT_FALSE(state.aborted) << "a communicator was used after its abort";
    return state;
  }

  static CommState& usable(cuda::Comm comm) {
    EXPECT_EQ(state_of(comm).polls_left, 0) << "a communicator was used before it had settled";
    return state_of(comm);
  }

  void unsettle(CommState& state) { state.polls_left = 1 + int(machine().random()() % 3); }

  void add(const char* name, NcclCall made, cuda::Comm comm, Stream stream) {
    const Lock lock = call(name);
    CommState& state = usable(comm);
    EXPECT_TRUE(group().open && (group().comm == nullptr || group().comm == &state));
    EXPECT_TRUE(stream != nullptr && made.count > 0 && made.peer < state.world->size());
    const auto offset_of = [&](const void* address) {
      const std::uintptr_t offset =
          std::uintptr_t(address) - std::uintptr_t(state.registered.data());
      return offset < state.registered.size() ? std::optional(std::ptrdiff_t(offset))
                                              : std::nullopt;
    };
    made.rank = state.rank;
    made.offsets = {offset_of(made.from), offset_of(made.to)};
    state.stream = stream;
    group().comm = &state;
    group().calls.push_back(std::make_shared<NcclCall>(made));
  }

  void lose_gpu() override {
    DoubleCuda::lose_gpu();
    for (const auto& comm : comms_) comm->world->withdraw(comm->rank);
  }

  std::vector<std::shared_ptr<CommState>> comms_;
};

}  // namespace ringfuse::test

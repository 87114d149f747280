#pragma once

#include <algorithm>

#include "gpu/double_cuda.h"

namespace ringfuse::test {

// The NCCL half of one rank's double. As in NCCL, a set-up and a first collective wait for all
// the ranks, and only the second heeds an abort.
class DoubleNccl final : public DoubleCuda {
 public:
  using DoubleCuda::DoubleCuda;

  int nccl_version() override {
    const Lock lock = call("nccl_version", false);
    return me().nccl_version;
  }

  std::string nccl_path() override { return "the double"; }

  cuda::CommId create_comm_id() override {
    const Lock lock = call("create_comm_id");
    cuda::CommId id{};
    cat(rank_, ' ', me().calls["create_comm_id"]).copy(id.data() + 100, 28);
    return id;
  }

  cuda::Comm create_comm(const cuda::CommId& id, int size, int rank, bool blocking) override {
    Lock lock = call("create_comm");
    std::shared_ptr<NcclWorld>& world = job_->worlds[id];
    if (!world) world = std::make_shared<NcclWorld>(size, job_->mirrors_peers);
    EXPECT_TRUE(world->size() == size && world->join(rank));
    machine().stir();
    machine().wait_until(lock, [&] { return world->complete() || job_->has_ended; });
    if (!world->complete()) throw Error("a rank never came");
    job_->communicators.insert(rank_);
    comms_.push_back(std::make_shared<CommState>(CommState{world, rank, blocking}));
    return reinterpret_cast<cuda::Comm>(comms_.back().get());
  }

  void check_comm(cuda::Comm comm) override {
    const Lock lock = call("check_comm");
    state_of(comm);
    if (!me().background_error.empty()) throw Error(me().background_error);
  }

  void destroy(cuda::Comm comm) noexcept override { abort(comm); }

  void abort(cuda::Comm comm) noexcept override {
    Lock lock = machine().lock();
    ++me().counts["abort"];
    machine().wait_until(lock, [&] { return me().freezes_in != "abort"; });
    CommState& state = state_of(comm);
    EXPECT_FALSE(state.launcher && state.launcher->expired()) << "its state died with a thread";
    state.aborted = true;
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
    Lock lock = call("end_group");
    EXPECT_TRUE(ended.open);
    if (ended.calls.empty()) return;
    CommState& state = *ended.comm;
    if (ended.calls[0]->is_collective() && state.world->connect(state.rank)) {
      machine().stir();
      machine().wait_until(lock, [&] { return state.world->connected() || state.aborted; });
    }
    if (state.aborted) throw Error("the group was aborted");
    static thread_local const auto kThisThread = std::make_shared<int>();
    if (!state.blocking && me().nccl_version < 22602) state.launcher = kThisThread;
    ++me().counts[cat("groups on ", ended.stream)];
    enqueue(
        lock, ended.stream,
        [&machine = machine(), comm = ended.comm, calls = ended.calls, arrived = false]() mutable {
          if (comm->aborted) return true;
          if (!std::exchange(arrived, true)) {
            for (const NcclCallPtr& each : calls) comm->world->arrive(each, machine.random());
            machine.stir();
          }
          return std::all_of(calls.begin(), calls.end(),
                             [](const auto& each) { return each->done; });
        });
  }

  void allreduce(const void* from, void* to, std::size_t count, cuda::NcclReduction reduction,
                 cuda::Comm comm, Stream stream) override {
    add("allreduce", {Kind::kAllreduce, from, to, count, reduction}, comm, stream);
  }

  void reducescatter(const void* from, void* to, std::size_t count, cuda::NcclReduction reduction,
                     cuda::Comm comm, Stream stream) override {
    add("reducescatter", {Kind::kReducescatter, from, to, count, reduction}, comm, stream);
  }

  void reduce(const void* from, void* to, std::size_t count, cuda::NcclReduction reduction,
              int root, cuda::Comm comm, Stream stream) override {
    add("reduce", {Kind::kReduce, from, to, count, reduction, root}, comm, stream);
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
    bool blocking;
    bool aborted = false;
    // Before 2.26.2, one that is not blocking points into the thread that launched last.
    std::optional<std::weak_ptr<int>> launcher{};
  };

  struct Group {
    bool open = false;
    CommState* comm = nullptr;
    Stream stream = nullptr;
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

  void add(const char* name, NcclCall made, cuda::Comm comm, Stream stream) {
    const Lock lock = call(name);
    CommState& state = state_of(comm);
    EXPECT_TRUE(group().open && (group().comm == nullptr || group().comm == &state));
    EXPECT_TRUE(made.count > 0 && made.peer < state.world->size());
    EXPECT_NE(made.reduction.op, ReduceOp::kAverage) << "NVSwitch cannot average";
    made.rank = state.rank;
    group().comm = &state;
    group().stream = stream;
    group().calls.push_back(std::make_shared<NcclCall>(made));
  }

  void lose_gpu() override {
    DoubleCuda::lose_gpu();
    for (const auto& comm : comms_) comm->world->withdraw(comm->rank);
  }

  std::vector<std::shared_ptr<CommState>> comms_;
};

}  // namespace ringfuse::test

#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collectives/topology.h"
#include "ops/operation.h"

// Turns the arguments of a call into an operation. A malformed tensor makes it `refused`, which
// the call reports. An argument that the ranks could disagree on only sets `error`, for the wait.
namespace ringfuse {

struct GroupRanks {
  const Topology& hosts;
  std::span<const int> job_ranks;
};

// Tensors that are moved into the operation.
using Taken = std::span<TensorView>;
inline Taken only(TensorView& tensor) { return {&tensor, 1}; }

OperationPtr make_reduction(OpDescriptor descriptor, Taken inputs, Taken outputs,
                            ReduceOptions options, const Topology& hosts);
OperationPtr make_broadcast(TensorView input, TensorView output, int root,
                            std::span<const int> job_ranks, std::string name);
OperationPtr make_allgather(bool grouped, Taken inputs, GatherOptions options);
OperationPtr make_allgather_into(TensorView input, TensorView output, const Topology& ranks,
                                 std::string name);
OperationPtr make_alltoall(TensorView input, std::optional<std::vector<std::int64_t>> splits,
                           std::optional<Destination> destination, int size, std::string name);
OperationPtr make_reduce(TensorView input, TensorView output, int root, const GroupRanks& group,
                         ReduceOptions options);
OperationPtr make_gather(TensorView input, int root, std::optional<Destination> destination,
                         const GroupRanks& group, std::string name);
OperationPtr make_scatter(TensorView input, int root,
                          std::optional<std::vector<std::int64_t>> splits,
                          std::optional<TensorView> output, const GroupRanks& group,
                          std::string name);
OperationPtr make_message(Kind kind, TensorView tensor, int peer, int tag, const GroupRanks& group);
// One with a name is the library's own, and needs every rank.
OperationPtr make_barrier(std::string name = {});
OperationPtr make_join(int gpu);
OperationPtr make_refusal(OpDescriptor descriptor, std::string name, const std::string& reason);

}  // namespace ringfuse

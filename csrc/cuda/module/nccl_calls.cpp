#include "core/text.h"
#include "cuda/module/module_api.h"
#include "cuda/module/nccl_library.h"

// Calls ncclName, and throws if it fails.
#define RINGFUSE_NCCL(name, ...) \
  nccl::library().check(nccl::library().name(__VA_ARGS__), "nccl" #name)

namespace ringfuse::cuda {
namespace {

using nccl::Op;
using nccl::Type;

Type type_of(DType dtype) {
  constexpr std::array<std::pair<DType, Type>, 10> kTypes{{{DType::kFloat32, Type::kFloat32},
                                                           {DType::kFloat16, Type::kFloat16},
                                                           {DType::kBFloat16, Type::kBFloat16},
                                                           {DType::kFloat64, Type::kFloat64},
                                                           {DType::kInt8, Type::kInt8},
                                                           {DType::kUInt8, Type::kUInt8},
                                                           {DType::kInt32, Type::kInt32},
                                                           {DType::kUInt32, Type::kUInt32},
                                                           {DType::kInt64, Type::kInt64},
                                                           {DType::kUInt64, Type::kUInt64}}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == dtype) return theirs;
  }
  throw Error(cat("NCCL cannot reduce ", name_of(dtype)));
}

Op op_of(ReduceOp op) {
  if (op == ReduceOp::kMin) return Op::kMin;
  if (op == ReduceOp::kMax) return Op::kMax;
  if (op == ReduceOp::kProduct) return Op::kProduct;
  return op == ReduceOp::kAverage ? Op::kAverage : Op::kSum;
}

}  // namespace

int ModuleApi::nccl_version() { return nccl::library().version; }

std::string ModuleApi::nccl_path() { return nccl::library().path; }

CommId ModuleApi::create_comm_id() {
  CommId id{};
  RINGFUSE_NCCL(GetUniqueId, &id);
  return id;
}

Comm ModuleApi::create_comm(const CommId& id, int size, int rank, bool blocking) {
  nccl::Config config{.blocking = blocking ? 1 : 0};
  Comm comm = nullptr;
  RINGFUSE_NCCL(CommInitRankConfig, &comm, size, id, rank, &config);
  return comm;
}

void ModuleApi::check_comm(Comm comm) {
  nccl::Result state{};
  RINGFUSE_NCCL(CommGetAsyncError, comm, &state);
  if (state != nccl::Result::kInProgress) nccl::library().check(state, "NCCL");
}

// NOLINTBEGIN(bugprone-exception-escape): where there is a communicator, the library has loaded
void ModuleApi::destroy(Comm comm) noexcept { nccl::library().CommDestroy(comm); }

void ModuleApi::abort(Comm comm) noexcept { nccl::library().CommAbort(comm); }
// NOLINTEND(bugprone-exception-escape)

void ModuleApi::begin_group() { RINGFUSE_NCCL(GroupStart); }

void ModuleApi::end_group() { RINGFUSE_NCCL(GroupEnd); }

void ModuleApi::allreduce(const void* from, void* to, std::size_t count, NcclReduction reduction,
                          Comm comm, Stream stream) {
  RINGFUSE_NCCL(AllReduce, from, to, count, type_of(reduction.dtype), op_of(reduction.op), comm,
                raw(stream));
}

void ModuleApi::reducescatter(const void* from, void* to, std::size_t count,
                              NcclReduction reduction, Comm comm, Stream stream) {
  RINGFUSE_NCCL(ReduceScatter, from, to, count, type_of(reduction.dtype), op_of(reduction.op), comm,
                raw(stream));
}

void ModuleApi::reduce(const void* from, void* to, std::size_t count, NcclReduction reduction,
                       int root, Comm comm, Stream stream) {
  RINGFUSE_NCCL(Reduce, from, to, count, type_of(reduction.dtype), op_of(reduction.op), root, comm,
                raw(stream));
}

void ModuleApi::allgather(const void* from, void* to, std::size_t bytes, Comm comm, Stream stream) {
  RINGFUSE_NCCL(AllGather, from, to, bytes, Type::kUInt8, comm, raw(stream));
}

void ModuleApi::broadcast(const void* from, void* to, std::size_t bytes, int root, Comm comm,
                          Stream stream) {
  RINGFUSE_NCCL(Broadcast, from, to, bytes, Type::kUInt8, root, comm, raw(stream));
}

void ModuleApi::send(const void* from, std::size_t bytes, int peer, Comm comm, Stream stream) {
  RINGFUSE_NCCL(Send, from, bytes, Type::kUInt8, peer, comm, raw(stream));
}

void ModuleApi::receive(void* to, std::size_t bytes, int peer, Comm comm, Stream stream) {
  RINGFUSE_NCCL(Recv, to, bytes, Type::kUInt8, peer, comm, raw(stream));
}

}  // namespace ringfuse::cuda

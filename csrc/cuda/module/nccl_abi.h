#pragma once

// The part of NCCL's ABI that Ringfuse uses, so that a build needs no NCCL and runs with any from
// 2.14 on. tests/cpp/gpu/nccl_abi_check.cpp compares it with the real header.

#include <cuda_runtime_api.h>

#include <cstddef>

#include "cuda/api.h"

namespace ringfuse::cuda::nccl {

inline constexpr int kOldestVersion = 21400;  // The first with `ncclCommInitRankConfig`.

enum class Result { kSuccess = 0, kCudaError = 1, kInProgress = 7 };
enum class Type {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16
};
enum class Op { kSum, kProduct, kMax, kMin, kAverage };

// As of 2.14. Later releases see that from `version`, and give their new fields the defaults.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 0;
  int unused = 0;
};

// Each function's name after "nccl", and its type.
#define RINGFUSE_NCCL_FUNCTIONS(X)                                                        \
  X(GetVersion, Result(int*))                                                             \
  X(GetErrorString, const char*(Result))                                                  \
  X(GetLastError, const char*(Comm))                                                      \
  X(GetUniqueId, Result(CommId*))                                                         \
  X(CommInitRankConfig, Result(Comm*, int, CommId, int, Config*))                         \
  X(CommGetAsyncError, Result(Comm, Result*))                                             \
  X(CommDestroy, Result(Comm))                                                            \
  X(CommAbort, Result(Comm))                                                              \
  X(GroupStart, Result())                                                                 \
  X(GroupEnd, Result())                                                                   \
  X(AllReduce, Result(const void*, void*, std::size_t, Type, Op, Comm, cudaStream_t))     \
  X(ReduceScatter, Result(const void*, void*, std::size_t, Type, Op, Comm, cudaStream_t)) \
  X(Reduce, Result(const void*, void*, std::size_t, Type, Op, int, Comm, cudaStream_t))   \
  X(AllGather, Result(const void*, void*, std::size_t, Type, Comm, cudaStream_t))         \
  X(Broadcast, Result(const void*, void*, std::size_t, Type, int, Comm, cudaStream_t))    \
  X(Send, Result(const void*, std::size_t, Type, int, Comm, cudaStream_t))                \
  X(Recv, Result(void*, std::size_t, Type, int, Comm, cudaStream_t))

struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RINGFUSE_DECLARE(name, ...) std::add_pointer_t<__VA_ARGS__> name = nullptr;
  RINGFUSE_NCCL_FUNCTIONS(RINGFUSE_DECLARE)
#undef RINGFUSE_DECLARE
};

}  // namespace ringfuse::cuda::nccl

#include "gpu/nccl_world.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/dtype.h"
#include "support/oracle.h"

namespace ringfuse::test {
namespace {

using Kind = NcclCall::Kind;
using Calls = std::vector<NcclCallPtr>;

Scalar in_dtype(DType dtype, Scalar value) {
  std::uint64_t slot = 0;
  store(dtype, &slot, 0, value);
  return load(dtype, &slot, 0);
}

Scalar combine(DType dtype, ReduceOp op, Scalar a, Scalar b) {
  if (op == ReduceOp::kMin) return std::fmin(a, b);  // NCCL drops NaNs here.
  if (op == ReduceOp::kMax) return std::fmax(a, b);
  if (!is_integer(dtype)) return in_dtype(dtype, op == ReduceOp::kProduct ? a * b : a + b);
  const auto x = std::uint64_t(cuda::Int128(a));
  const auto y = std::uint64_t(cuda::Int128(b));
  return in_dtype(dtype, Scalar(op == ReduceOp::kProduct ? x * y : x + y));
}

// In the order of `calls`, rounding at each step.
std::vector<std::byte> reduce(const Calls& calls, std::size_t count) {
  const auto [dtype, op] = calls[0]->reduction;
  EXPECT_TRUE(size_of(dtype) != 2 || is_half(dtype)) << "NCCL has no 16-bit integers";
  EXPECT_TRUE(is_real_float(dtype) || is_integer(dtype));
  std::vector<std::byte> result(count * size_of(dtype));
  for (std::size_t i = 0; i < count; ++i) {
    Scalar total = 0;
    for (const NcclCallPtr& call : calls) {
      const Scalar value = load(dtype, call->from, i);
      total = call == calls[0] ? value : combine(dtype, op, total, value);
    }
    store(dtype, result.data(), i, total);
  }
  return result;
}

// Buffers either do not overlap, or do so in the one way that is called in place.
void check_overlap(const NcclCall& call, std::size_t ranks) {
  const auto share = std::ptrdiff_t(call.count * size_of(call.reduction.dtype));
  const auto sent = share * std::ptrdiff_t(call.kind == Kind::kReducescatter ? ranks : 1);
  const auto received = share * std::ptrdiff_t(call.kind == Kind::kAllgather ? ranks : 1);
  const auto distance = std::ptrdiff_t(std::uintptr_t(call.to) - std::uintptr_t(call.from));
  const std::ptrdiff_t in_place =
      (sent - received) / std::ptrdiff_t(std::max<std::size_t>(ranks - 1, 1)) * call.rank;
  EXPECT_TRUE(distance == in_place || distance >= sent || -distance >= received);
}

bool matches(const NcclCall& a, const NcclCall& b) {
  const auto terms = [](const NcclCall& call) {
    return std::tuple(call.kind, call.count, call.reduction.dtype, call.reduction.op, call.peer);
  };
  return terms(a) == terms(b);
}

void run_collective(Calls calls, std::mt19937& random) {
  const NcclCall first = *calls[0];
  for (const NcclCallPtr& call : calls) {
    ASSERT_TRUE(matches(*call, first))
        << "ranks " << first.rank << " and " << call->rank << " made different NCCL calls";
    check_overlap(*call, calls.size());
  }
  const std::size_t share = first.count * size_of(first.reduction.dtype);
  std::shuffle(calls.begin(), calls.end(), random);
  std::vector<std::byte> result(first.kind == Kind::kAllgather ? share * calls.size() : share);
  const bool has_one_result = first.kind == Kind::kReduce;
  if (first.kind == Kind::kAllreduce || has_one_result) result = reduce(calls, first.count);
  if (first.kind == Kind::kReducescatter) result = reduce(calls, first.count * calls.size());
  std::ranges::sort(calls, {}, [](const NcclCallPtr& call) { return call->rank; });
  for (std::size_t rank = 0; rank < calls.size(); ++rank) {
    const NcclCallPtr& call = calls[rank];
    if (first.kind == Kind::kAllgather) std::memcpy(&result[rank * share], call->from, share);
    if (call->rank == first.peer && !has_one_result) std::memcpy(result.data(), call->from, share);
  }
  for (const NcclCallPtr& call : calls) {
    if (has_one_result && call->rank != first.peer) continue;
    const bool scatters = first.kind == Kind::kReducescatter;
    std::memcpy(call->to, &result[scatters ? call->rank * share : 0],
                scatters ? share : result.size());
  }
}

void run_message(const Calls& calls) {
  const bool send_is_first = calls[0]->kind == Kind::kSend;
  const NcclCall& send = *calls[send_is_first ? 0 : 1];
  const NcclCall& receive = *calls[send_is_first ? 1 : 0];
  ASSERT_EQ(send.count, receive.count) << "from rank " << send.rank << " to " << receive.rank;
  std::memcpy(receive.to, send.from, send.count);
}

}  // namespace

bool NcclWorld::join(int rank) {
  return rank >= 0 && rank < size_ && issued_.try_emplace(rank).second;
}

void NcclWorld::arrive(const NcclCallPtr& call, std::mt19937& random) {
  const bool sends = call->kind == Kind::kSend;
  const bool is_message = !call->is_collective();
  const Channel channel = !is_message ? Channel(-1, -1)
                          : sends     ? Channel(call->rank, call->peer)
                                      : Channel(call->peer, call->rank);
  const std::pair key(channel, issued_.at(call->rank)[{channel, sends}]++);
  Calls& calls = waiting_[key];
  calls.push_back(call);
  while (mirrors_ && !is_message && int(calls.size()) < size_) {
    calls.push_back(std::make_shared<NcclCall>(*call));
  }
  if (int(calls.size()) < (is_message ? 2 : size_)) return;
  if (is_message) {
    run_message(calls);
  } else {
    run_collective(calls, random);
  }
  for (const NcclCallPtr& each : calls) each->done = true;
  waiting_.erase(key);
}

void NcclWorld::withdraw(int rank) {
  for (auto& [key, calls] : waiting_) {
    std::erase_if(calls, [&](const NcclCallPtr& call) { return call->rank == rank; });
  }
}

}  // namespace ringfuse::test

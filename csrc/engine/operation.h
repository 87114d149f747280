#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "ringfuse/communicator.h"

namespace ringfuse {

enum class Kind : std::uint8_t { kAllreduce, kGroupedAllreduce, kBroadcast, kAllgather, kBarrier };
inline constexpr std::size_t kKindCount = 5;

std::string_view name_of(Kind kind);

// One submitted collective.
struct Operation {
  Kind kind = Kind::kBarrier;
  AllreduceOptions options;  // Other kinds use only the name.
  int root = 0;
  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;  // An allgather's is filled in when it runs.

  // Set by `identify`. Ranks pair operations by key, and require equal signatures.
  std::uint64_t number = 0;
  std::uint64_t key = 0;
  std::uint64_t signature = 0;

  std::size_t finished_tensors = 0;
  std::exception_ptr error;
  std::atomic<bool> done{false};

  [[nodiscard]] bool is_allreduce() const { return kind <= Kind::kGroupedAllreduce; }

  // `unnamed_number` counts this kind's unnamed operations, and matters only without a name.
  void identify(std::uint64_t unnamed_number);

  // As in Horovod: "allreduce.loss", "allreduce.noname.3", "grouped_allreduce.g_1of2".
  [[nodiscard]] std::string label() const;
  [[nodiscard]] std::string label(std::size_t tensor) const;
};

using OperationPtr = std::shared_ptr<Operation>;

// These throw `std::invalid_argument` for a malformed tensor. A dtype, scale or root that cannot
// work sets `error` instead.
OperationPtr make_allreduce(Kind kind, std::vector<TensorView> inputs,
                            std::vector<TensorView> outputs, AllreduceOptions options);
OperationPtr make_broadcast(TensorView input, TensorView output, int root, int size,
                            std::string name);
OperationPtr make_allgather(TensorView input, std::string name);
OperationPtr make_barrier(std::string name = {});

std::vector<TensorView> only(TensorView tensor);

}  // namespace ringfuse

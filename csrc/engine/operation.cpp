#include "engine/operation.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <unordered_map>

#include "core/dtype.h"
#include "core/hash.h"
#include "core/strided.h"
#include "core/text.h"

namespace ringfuse {
namespace {

template <class... Parts>
std::string complaint(const Operation& operation, const Parts&... parts) {
  const std::string& name = operation.options.name;
  return cat(name_of(operation.kind), name.empty() ? "" : ".", name, ": ", parts...);
}

template <class... Parts>
[[noreturn]] void reject(const Operation& operation, const Parts&... parts) {
  throw std::invalid_argument(complaint(operation, parts...));
}

// For a fault in what the ranks must agree on. The operation still goes through agreement: if only
// some ranks have the fault, all get a mismatch, and none goes on to pair with the wrong operation.
template <class Exception = std::invalid_argument, class... Parts>
void doom(Operation& operation, const Parts&... parts) {
  operation.error = std::make_exception_ptr(Exception(complaint(operation, parts...)));
}

void check_view(const Operation& operation, const TensorView& view) {
  if (std::any_of(view.shape.begin(), view.shape.end(), [](auto extent) { return extent < 0; })) {
    reject(operation, "the shape ", format_shape(view.shape), " has a negative extent");
  }
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    reject(operation, "a tensor has ", view.shape.size(), " dimensions but ", view.strides.size(),
           " strides");
  }
  if (view.bytes() > 0 && view.data == nullptr) reject(operation, "a tensor's data is null");
}

void check_inputs_and_outputs(const Operation& operation) {
  if (operation.inputs.size() != operation.outputs.size()) {
    reject(operation, "there are ", operation.inputs.size(), " inputs but ",
           operation.outputs.size(), " outputs");
  }
  for (std::size_t i = 0; i < operation.inputs.size(); ++i) {
    const TensorView& input = operation.inputs[i];
    const TensorView& output = operation.outputs[i];
    check_view(operation, input);
    check_view(operation, output);
    if (input.dtype != output.dtype || input.shape != output.shape) {
      reject(operation, "the input is ", name_of(input.dtype), format_shape(input.shape),
             " but the output is ", name_of(output.dtype), format_shape(output.shape));
    }
    if (repeats_elements(output)) {
      reject(operation, "cannot write to an expanded tensor, whose elements share memory");
    }
  }
}

// Slices stream through one after another, so the second copy would read the first one's result.
void check_outputs_differ(const Operation& operation) {
  if (operation.outputs.size() < 2) return;
  std::unordered_map<void*, std::size_t> seen;
  for (std::size_t i = 0; i < operation.outputs.size(); ++i) {
    if (operation.outputs[i].count() == 0) continue;
    const auto [first, is_new] = seen.try_emplace(operation.outputs[i].data, i);
    if (!is_new)
      reject(operation, "tensors ", first->second + 1, " and ", i + 1,
             " are the same memory; list it once");
  }
}

void check_reduction(Operation& operation) {
  const AllreduceOptions& options = operation.options;
  const std::string_view op = name_of(options.op);
  if (!std::isfinite(options.prescale) || !std::isfinite(options.postscale)) {
    doom(operation, "the scale factors must be finite, not ", options.prescale, " and ",
         options.postscale);
  }
  const bool adds = options.op == ReduceOp::kSum || options.op == ReduceOp::kAverage;
  for (const TensorView& input : operation.inputs) {
    if (input.dtype == DType::kBool) {
      doom(operation, "bool tensors cannot be reduced; convert them to an integer type");
    }
    if (is_complex(input.dtype) && !adds) {
      doom(operation, name_of(input.dtype), " tensors support Sum and Average, not ", op);
    }
  }
}

OperationPtr make(Kind kind, std::string name) {
  auto operation = std::make_shared<Operation>();
  operation->kind = kind;
  operation->options.name = std::move(name);
  return operation;
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array<std::string_view, kKindCount> kNames{"allreduce", "grouped_allreduce",
                                                            "broadcast", "allgather", "barrier"};
  return kNames.at(std::size_t(kind));
}

void Operation::identify(std::uint64_t unnamed_number) {
  number = options.name.empty() ? unnamed_number : 0;
  Hash hash;
  key = hash.add(number << 8 | std::uint64_t(kind)).add(options.name).value();

  // Whatever is hashed here, mismatch.cpp must be able to name.
  hash.add(std::uint64_t(root) << 16 | std::uint64_t(options.bucket) << 8 |
           std::uint64_t(options.op));
  hash.add(std::bit_cast<std::uint64_t>(options.prescale));
  hash.add(std::bit_cast<std::uint64_t>(options.postscale));
  for (const TensorView& input : inputs) {
    hash.add(input.shape.size() << 8 | std::uint64_t(input.dtype));
    const std::size_t first_shared = kind == Kind::kAllgather ? 1 : 0;
    for (std::size_t d = first_shared; d < input.shape.size(); ++d) {
      hash.add(std::uint64_t(input.shape[d]));
    }
  }
  signature = hash.value();
}

std::string Operation::label() const {
  const std::string suffix = options.name.empty() ? "noname." + std::to_string(number) : "";
  return std::string(name_of(kind)) + '.' + options.name + suffix;
}

std::string Operation::label(std::size_t tensor) const {
  if (kind != Kind::kGroupedAllreduce) return label();
  return label() + '_' + std::to_string(tensor + 1) + "of" + std::to_string(inputs.size());
}

OperationPtr make_allreduce(Kind kind, std::vector<TensorView> inputs,
                            std::vector<TensorView> outputs, AllreduceOptions options) {
  OperationPtr operation = make(kind, {});
  operation->options = std::move(options);
  operation->inputs = std::move(inputs);
  operation->outputs = std::move(outputs);
  check_inputs_and_outputs(*operation);
  check_outputs_differ(*operation);
  check_reduction(*operation);
  return operation;
}

OperationPtr make_broadcast(TensorView input, TensorView output, int root, int size,
                            std::string name) {
  OperationPtr operation = make(Kind::kBroadcast, std::move(name));
  operation->root = root;
  operation->inputs = only(std::move(input));
  operation->outputs = only(std::move(output));
  if (root < 0 || root >= size) {
    doom(*operation, "invalid root rank ", root, "; the ranks are 0 to ", size - 1);
  }
  check_inputs_and_outputs(*operation);
  return operation;
}

OperationPtr make_allgather(TensorView input, std::string name) {
  OperationPtr operation = make(Kind::kAllgather, std::move(name));
  operation->inputs = only(std::move(input));
  check_view(*operation, operation->inputs[0]);
  if (operation->inputs[0].shape.empty()) {
    doom<Error>(*operation, "cannot gather a scalar (a rank-zero tensor); give it a dimension");
  }
  return operation;
}

OperationPtr make_barrier(std::string name) { return make(Kind::kBarrier, std::move(name)); }

std::vector<TensorView> only(TensorView tensor) {
  std::vector<TensorView> tensors;
  tensors.push_back(std::move(tensor));
  return tensors;
}

}  // namespace ringfuse

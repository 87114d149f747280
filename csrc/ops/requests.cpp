#include "ops/requests.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "core/dtype.h"
#include "core/overlap.h"
#include "core/strided.h"
#include "core/text.h"

namespace ringfuse {
namespace {

template <class... Parts>
std::string complaint(const Operation& operation, const Parts&... parts) {
  const std::string& name = operation.options.name;
  return cat(operation.title(), name.empty() ? "" : ".", name, ": ", parts...);
}

template <class... Parts>
[[noreturn]] void reject(const Operation& operation, const Parts&... parts) {
  throw std::invalid_argument(complaint(operation, parts...));
}

// The operation still goes through agreement: if only some ranks have the fault, all get a
// mismatch, and none goes on to pair with the wrong operation.
template <class Exception = std::invalid_argument, class... Parts>
void doom(Operation& operation, const Parts&... parts) {
  if (operation.error) return;
  operation.error = std::make_exception_ptr(Exception(complaint(operation, parts...)));
}

std::string place_of(int gpu) { return gpu == kHost ? "the CPU" : cat("GPU ", gpu); }

std::string spell(const TensorView& tensor) {
  return cat(tensor.opaque_type.empty() ? name_of(tensor.dtype) : tensor.opaque_type,
             format_shape(tensor.shape));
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
  if (view.gpu != operation.gpu) {
    reject(operation, "its tensors must share a device, but one is on ", place_of(operation.gpu),
           " and one on ", place_of(view.gpu));
  }
}

// `complete(operation)` adds the rest, and may reject it.
template <class Complete>
OperationPtr make(OpDescriptor descriptor, ReduceOptions options, Taken inputs, Complete complete) {
  auto operation = std::make_shared<Operation>();
  static_cast<OpDescriptor&>(*operation) = descriptor;
  operation->options = std::move(options);
  operation->inputs.assign(std::move_iterator(inputs.begin()), std::move_iterator(inputs.end()));
  operation->has_results = descriptor.traits().gathers;
  if (!operation->inputs.empty()) operation->gpu = operation->inputs[0].gpu;
  try {
    for (const TensorView& input : operation->inputs) check_view(*operation, input);
    complete(*operation);
  } catch (const std::invalid_argument& error) {
    operation->refuse(error.what());
  }
  return operation;
}

// An output has `share(rows)` of its input's rows.
template <class Share>
void take_outputs(Operation& operation, Taken outputs, Share share) {
  operation.outputs.assign(std::move_iterator(outputs.begin()), std::move_iterator(outputs.end()));
  if (operation.inputs.size() != operation.outputs.size()) {
    reject(operation, "there are ", operation.inputs.size(), " inputs but ",
           operation.outputs.size(), " outputs");
  }
  for (std::size_t i = 0; i < operation.inputs.size(); ++i) {
    const TensorView& input = operation.inputs[i];
    const TensorView& output = operation.outputs[i];
    check_view(operation, output);
    bool fits = input.dtype == output.dtype &&
                (output.opaque_type.empty() || input.opaque_type == output.opaque_type) &&
                input.shape.size() == output.shape.size();
    for (std::size_t d = 0; fits && d < input.shape.size(); ++d) {
      fits = output.shape[d] == (d == 0 ? share(input.shape[0]) : input.shape[d]);
    }
    if (!fits) {
      TensorView wanted = input;
      if (!wanted.shape.empty()) wanted.shape[0] = share(input.shape[0]);
      reject(operation, "the input is ", spell(input), " but the output is ", spell(output),
             wanted.shape == input.shape ? "" : ", and not " + spell(wanted));
    }
    if (overlaps_itself(output)) {
      reject(operation, "cannot write to a tensor whose elements share memory, as those of an ",
             "expanded tensor or a sliding window do; pass a copy");
    }
  }
}

template <class Exception>
void require_rows(Operation& operation) {
  for (const TensorView& input : operation.inputs) {
    if (!input.shape.empty()) continue;
    doom<Exception>(operation, "a scalar (a rank-zero tensor) has no rows; give it a dimension");
  }
}

void check_adasum(Operation& operation, const Topology& hosts) {
  if (operation.kind != Kind::kAllreduce) {
    doom<UnsupportedError>(operation, "only allreduce supports Adasum");
  }
  // GPUs average within a host, as Horovod's do.
  const bool on_gpu = operation.gpu != kHost;
  const int vectors = on_gpu ? hosts.host_count() : hosts.size();
  if (!std::has_single_bit(unsigned(vectors))) {
    doom<UnsupportedError>(operation, "Adasum needs a power of two of ", on_gpu ? "hosts" : "ranks",
                           ", not ", vectors);
  }
  for (const TensorView& input : operation.inputs) {
    if (is_real_float(input.dtype)) continue;
    doom(operation, "Adasum needs floating-point tensors, not ", name_of(input.dtype));
  }
}

void check_reduction(Operation& operation, const Topology& hosts) {
  const ReduceOptions& options = operation.options;
  const std::string_view op = name_of(options.op);
  if (!std::isfinite(options.prescale) || !std::isfinite(options.postscale)) {
    doom(operation, "the scale factors must be finite, not ", options.prescale, " and ",
         options.postscale);
  }
  const bool adds = options.op == ReduceOp::kSum || options.op == ReduceOp::kAverage;
  for (const TensorView& input : operation.inputs) {
    if (!input.opaque_type.empty()) doom(operation, input.opaque_type, " cannot be reduced");
    if (input.dtype == DType::kBool) {
      doom(operation, "bool tensors cannot be reduced; convert them to an integer type");
    }
    if (is_complex(input.dtype) && !adds) {
      doom(operation, name_of(input.dtype), " tensors support Sum and Average, not ", op);
    }
  }
  if (quantizes(options.compression) && operation.gpu != kHost) {
    doom<UnsupportedError>(operation, name_of(options.compression),
                           " compression is for tensors on the CPU; on a GPU use fp16 or bf16");
  }
  if (options.op == ReduceOp::kAdasum) check_adasum(operation, hosts);
}

void check_splits(Operation& operation, std::int64_t rows, int size) {
  const std::vector<std::int64_t>& splits = operation.splits;
  if (int(splits.size()) != size) {
    return doom(operation, "there are ", splits.size(), " splits for ", size, " ranks");
  }
  std::int64_t left = rows;
  for (const std::int64_t split : splits) {
    if (split < 0 || split > left) {
      return doom(operation, "the splits ", format_shape(splits),
                  " must not be negative, nor add up to more than the tensor's ", rows, " rows");
    }
    left -= split;
  }
}

// For a caller that gives the output of an operation that gathers.
void gather_into(Operation& operation, Destination destination) {
  auto& [output, rows] = destination;
  if (output.count() > 0 && !is_dense(output)) reject(operation, "the output must be dense");
  const std::int64_t any = output.shape.empty() ? 0 : output.shape[0];
  const std::int64_t total = rows.empty() ? any : std::reduce(rows.begin(), rows.end());
  take_outputs(operation, only(output), [&](std::int64_t /*rows*/) { return total; });
  operation.rows_by_rank = {std::move(rows)};
  operation.has_results = false;
}

// The same for one that scatters too, which cannot work in place.
void exchange_into(Operation& operation, std::optional<Destination> destination, int size) {
  if (!destination || operation.error) return;
  if (!destination->splits.empty() && int(destination->splits.size()) != size) {
    reject(operation, "the output has ", destination->splits.size(), " splits for ", size,
           " ranks");
  }
  gather_into(operation, *std::move(destination));
  const TensorView& input = operation.inputs[0];
  const TensorView& output = operation.outputs[0];
  if (input.count() > 0 && output.count() > 0 && overlap(input, output)) {
    reject(operation, "the output overlaps the input; pass a copy");
  }
}

// The root's place among `job_ranks`, or -1.
int find_root(Operation& operation, std::span<const int> job_ranks) {
  const auto found = std::ranges::lower_bound(job_ranks, operation.root);
  if (found != job_ranks.end() && *found == operation.root) return int(found - job_ranks.begin());
  doom(operation, "invalid ", operation.traits().is_message ? "rank " : "root rank ",
       operation.root, "; it runs on ", format_ranks(job_ranks));
  return -1;
}

// An output for a rank that gets nothing.
TensorView no_output_for(const TensorView& input) {
  return {.dtype = input.dtype,
          .shape = input.shape,
          .gpu = input.gpu,
          .stream = input.stream,
          .stream_ordered = true};
}

void take_splits(Operation& operation, std::optional<std::vector<std::int64_t>> splits, int size) {
  require_rows<Error>(operation);
  if (operation.error) return;
  const std::int64_t rows = operation.inputs[0].shape[0];
  if (!splits && rows % size != 0) {
    doom(operation, rows, " rows do not divide among ", size, " ranks; give splits");
  }
  operation.splits = std::move(splits).value_or(std::vector(size, rows / size));
  check_splits(operation, rows, size);
}

}  // namespace

OperationPtr make_reduction(OpDescriptor descriptor, Taken inputs, Taken outputs,
                            ReduceOptions options, const Topology& hosts) {
  const bool scatters = descriptor.traits().scatters;
  descriptor.allows_join = !scatters;
  return make(descriptor, std::move(options), inputs, [&](Operation& operation) {
    take_outputs(operation, outputs, [&](std::int64_t rows) {
      return scatters ? std::int64_t(share_of_rows(rows, hosts.rank(), hosts.size()).count) : rows;
    });
    if (scatters) require_rows<std::invalid_argument>(operation);
    check_reduction(operation, hosts);
  });
}

OperationPtr make_broadcast(TensorView input, TensorView output, int root,
                            std::span<const int> job_ranks, std::string name) {
  const OpDescriptor descriptor{.kind = Kind::kBroadcast, .root = root};
  return make(descriptor, {std::move(name)}, only(input), [&](Operation& operation) {
    take_outputs(operation, only(output), std::identity());
    find_root(operation, job_ranks);
  });
}

OperationPtr make_allgather(bool grouped, Taken inputs, GatherOptions options) {
  return make({Kind::kAllgather, grouped, options.allow_join}, {std::move(options.name)}, inputs,
              require_rows<Error>);
}

OperationPtr make_allgather_into(TensorView input, TensorView output, const Topology& ranks,
                                 std::string name) {
  const OpDescriptor descriptor{.kind = Kind::kAllgather, .even = true};
  return make(descriptor, {std::move(name)}, only(input), [&](Operation& operation) {
    require_rows<Error>(operation);
    if (operation.error) return;
    const TensorView& own = operation.inputs[0];
    const void* own_part = static_cast<std::byte*>(output.data) + ranks.rank() * own.bytes();
    operation.input_is_in_output = own.data == own_part && is_dense(own);
    gather_into(operation, {std::move(output), std::vector(ranks.size(), own.shape[0])});
  });
}

OperationPtr make_alltoall(TensorView input, std::optional<std::vector<std::int64_t>> splits,
                           std::optional<Destination> destination, int size, std::string name) {
  const OpDescriptor descriptor{.kind = Kind::kAlltoall};
  return make(descriptor, {std::move(name)}, only(input), [&](Operation& operation) {
    take_splits(operation, std::move(splits), size);
    exchange_into(operation, std::move(destination), size);
    if (operation.has_results || operation.error) return;
    const auto is_first = [&](std::int64_t rows) { return rows == operation.splits[0]; };
    if (std::ranges::all_of(operation.splits, is_first) &&
        std::ranges::all_of(operation.rows_by_rank[0], is_first) &&
        operation.outputs[0].shape[0] == size * operation.splits[0]) {
      operation.even_split = operation.splits[0];
    }
  });
}

OperationPtr make_reduce(TensorView input, TensorView output, int root, const GroupRanks& group,
                         ReduceOptions options) {
  const OpDescriptor descriptor{.kind = Kind::kReduce, .root = root};
  return make(descriptor, std::move(options), only(input), [&](Operation& operation) {
    if (find_root(operation, group.job_ranks) == group.hosts.rank()) {
      take_outputs(operation, only(output), std::identity());
    } else {
      operation.outputs.push_back(no_output_for(operation.inputs[0]));
    }
    check_reduction(operation, group.hosts);
  });
}

OperationPtr make_gather(TensorView input, int root, std::optional<Destination> destination,
                         const GroupRanks& group, std::string name) {
  const OpDescriptor descriptor{.kind = Kind::kGather, .root = root};
  return make(descriptor, {std::move(name)}, only(input), [&](Operation& operation) {
    require_rows<Error>(operation);
    const int place = find_root(operation, group.job_ranks);
    if (operation.error) return;
    operation.splits.resize(group.hosts.size());
    operation.splits[place] = operation.inputs[0].shape[0];
    if (place != group.hosts.rank()) return;
    exchange_into(operation, std::move(destination), group.hosts.size());
  });
}

OperationPtr make_scatter(TensorView input, int root,
                          std::optional<std::vector<std::int64_t>> splits,
                          std::optional<TensorView> output, const GroupRanks& group,
                          std::string name) {
  const OpDescriptor descriptor{.kind = Kind::kScatter, .root = root};
  const int size = group.hosts.size();
  return make(descriptor, {std::move(name)}, only(input), [&](Operation& operation) {
    require_rows<Error>(operation);
    const int place = find_root(operation, group.job_ranks);
    if (operation.error) return;
    if (place != group.hosts.rank()) {
      operation.inputs[0].shape[0] = 0;
      splits.reset();
    }
    take_splits(operation, std::move(splits), size);
    if (output) exchange_into(operation, Destination{*std::move(output)}, size);
  });
}

OperationPtr make_message(Kind kind, TensorView tensor, int peer, int tag,
                          const GroupRanks& group) {
  const bool sends = kind == Kind::kSend;
  const bool from_any = !sends && peer == kAnySource;
  std::string name = sends ? "to_" : "from_";
  name.append(from_any ? "any" : std::to_string(peer)).append(".tag_").append(std::to_string(tag));
  const OpDescriptor descriptor{.kind = kind, .root = peer};
  return make(descriptor, {std::move(name)}, only(tensor), [&](Operation& operation) {
    operation.tag = tag;
    operation.peer = from_any ? kAnySource : find_root(operation, group.job_ranks);
    if (sends) {
      operation.outputs.push_back(no_output_for(operation.inputs[0]));
    } else {
      TensorView output = operation.inputs[0];
      take_outputs(operation, only(output), std::identity());
    }
    if (operation.gpu != kHost && operation.peer == group.hosts.rank()) {
      reject(operation, "a rank cannot send a GPU's tensor to itself; copy it");
    }
  });
}

OperationPtr make_barrier(std::string name) {
  const OpDescriptor descriptor{.kind = Kind::kBarrier, .allows_join = name.empty()};
  return make(descriptor, {std::move(name)}, {}, [](Operation& /*operation*/) {});
}

OperationPtr make_join(int gpu) {
  return make({Kind::kJoin}, {"noname"}, {}, [&](Operation& operation) {
    operation.gpu = std::max(gpu, kHost);
    operation.joined_at = Clock::now();
  });
}

OperationPtr make_refusal(OpDescriptor descriptor, std::string name, const std::string& reason) {
  return make(descriptor, {std::move(name)}, {},
              [&](Operation& operation) { operation.refuse(reason); });
}

}  // namespace ringfuse

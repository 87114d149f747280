#include "bindings/xla/call.h"

#include <span>
#include <stdexcept>

#include "core/text.h"

namespace ringfuse::xla {
namespace {

DType dtype_for(DataType type) {
  switch (type) {
    case DataType::kPred:
      return DType::kBool;
    case DataType::kS8:
      return DType::kInt8;
    case DataType::kS16:
      return DType::kInt16;
    case DataType::kS32:
      return DType::kInt32;
    case DataType::kS64:
      return DType::kInt64;
    case DataType::kU8:
      return DType::kUInt8;
    case DataType::kU16:
      return DType::kUInt16;
    case DataType::kU32:
      return DType::kUInt32;
    case DataType::kU64:
      return DType::kUInt64;
    case DataType::kF16:
      return DType::kFloat16;
    case DataType::kF32:
      return DType::kFloat32;
    case DataType::kF64:
      return DType::kFloat64;
    case DataType::kC64:
      return DType::kComplex64;
    case DataType::kBF16:
      return DType::kBFloat16;
    case DataType::kC128:
      return DType::kComplex128;
  }
  throw std::invalid_argument(cat("Ringfuse has no dtype for XLA's type ", int(type)));
}

std::vector<TensorView> views_of(const Buffers& all, int gpu, Stream stream) {
  std::vector<TensorView> views;
  for (const Buffer* buffer : std::span(all.buffers, all.count - 1)) {
    views.push_back({.data = buffer->data,
                     .dtype = dtype_for(buffer->type),
                     .shape = {buffer->extents, buffer->extents + buffer->rank},
                     .strides = {},
                     .owner = {},
                     .gpu = gpu,
                     .stream = stream});
  }
  return views;
}

std::string_view view_of(const Text& text) { return {text.data, text.length}; }

}  // namespace

Call::Call(const CallFrame& frame, int gpu, Stream stream)
    : attributes_(frame.attributes),
      inputs_(views_of(frame.arguments, gpu, stream)),
      outputs_(views_of(frame.results, gpu, stream)) {}

const void* Call::attribute(std::string_view name) const {
  for (std::int64_t i = 0; i < attributes_.count; ++i) {
    if (view_of(*attributes_.names[i]) == name) return attributes_.values[i];
  }
  throw std::invalid_argument(cat("the call lacks its ", name, "; compile it with this release"));
}

std::string_view Call::text(std::string_view name) const {
  return view_of(*static_cast<const Text*>(attribute(name)));
}

ReduceOptions Call::options() const {
  return {.name = std::string(text("name")),
          .op = ReduceOp(number<std::int64_t>("op")),
          .prescale = number<double>("prescale"),
          .postscale = number<double>("postscale"),
          .compression = Compression(number<std::int64_t>("wire"))};
}

void Call::run(Communicator& communicator) const {
  const std::string_view kind = text("kind");
  const ReduceOptions terms = options();
  if (kind == "allreduce") return communicator.grouped_allreduce(inputs_, outputs_, terms);
  if (kind == "reducescatter") {
    return communicator.grouped_reducescatter_async(inputs_, outputs_, terms).wait();
  }
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    // With the count, trees of different sizes cannot pair in part.
    const std::size_t count = inputs_.size();
    const std::string name = count == 1 ? terms.name : cat(terms.name, '.', i + 1, "_of_", count);
    if (kind == "broadcast") {
      communicator.broadcast(inputs_[i], outputs_[i], int(number<std::int64_t>("root")), name);
    } else if (kind == "allgather") {
      communicator.allgather_into(inputs_[i], outputs_[i], name);
    } else if (kind == "alltoall") {
      const std::vector splits(communicator.size(), inputs_[i].shape[0] / communicator.size());
      communicator.alltoall(inputs_[i], splits, {outputs_[i], splits}, name);
    } else {
      throw std::invalid_argument(cat("Ringfuse has no collective ", kind, " for XLA"));
    }
  }
}

}  // namespace ringfuse::xla

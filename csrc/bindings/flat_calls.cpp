#include "bindings/flat_calls.h"

#include <pybind11/stl.h>

#include <cstdint>
#include <optional>

#include "bindings/arrays/arrays.h"
#include "bindings/fast_call.h"
#include "bindings/numbered.h"
#include "bindings/operands.h"
#include "bindings/options.h"
#include "ops/kind.h"

namespace ringfuse::bindings {
namespace {

using Counts = std::vector<std::int64_t>;

std::optional<TensorView> import_flat(py::handle array, bool writable) {
  std::optional<TensorView> view = PyTuple_CheckExact(array.ptr()) != 0
                                       ? import_array(array, writable)
                                       : import_directly(array, writable);
  if (!view) return view;
  auto stride = std::int64_t(size_of(view->dtype));
  for (std::size_t d = view->strides.size(); d-- > 0 && view->count() > 0;) {
    if (view->shape[d] != 1 && view->strides[d] != stride) return std::nullopt;
    stride *= view->shape[d];
  }
  view->shape = {std::int64_t(view->count())};
  view->strides.clear();
  return view;
}

bool share_memory(const TensorView& a, const TensorView& b) {
  const auto begin = [](const TensorView& view) { return std::uintptr_t(view.data); };
  return std::max(begin(a), begin(b)) < std::min(begin(a) + a.bytes(), begin(b) + b.bytes());
}

struct FlatCall {
  template <Kind kKind>
  void read_detail(py::handle detail) {
    if constexpr (traits_of(kKind).reduces) options = unpack(detail);
    if constexpr (traits_of(kKind).is_message) tag = detail.cast<int>();
    if constexpr (traits_of(kKind).has_splits) {
      if (!detail.is_none()) {
        std::tie(sent, expected) = detail.cast<std::pair<Counts, Counts>>();
        return;
      }
      sent.assign(self.size(), input.shape[0] / self.size());
      expected.assign(self.size(), output.shape[0] / self.size());
    }
  }

  template <Kind kKind>
  void run() {
    if constexpr (kKind == Kind::kAllreduce) {
      self.allreduce(input, input, options);
    } else if constexpr (kKind == Kind::kReduce) {
      self.reduce(input, input, peer, std::move(options));
    } else if constexpr (kKind == Kind::kBroadcast) {
      self.broadcast(input, input, peer);
    } else if constexpr (kKind == Kind::kAllgather) {
      self.allgather_into(std::move(input), std::move(output));
    } else if constexpr (kKind == Kind::kReducescatter) {
      self.reducescatter(std::move(input), std::move(output), std::move(options));
    } else if constexpr (kKind == Kind::kAlltoall) {
      self.alltoall(std::move(input), std::move(sent), {std::move(output), std::move(expected)});
    } else {
      submit<kKind>().wait();
    }
  }

  template <Kind kKind>
  Handle submit() {
    if constexpr (kKind == Kind::kAllreduce) {
      return self.allreduce_async(input, input, options);
    } else if constexpr (kKind == Kind::kReduce) {
      return self.reduce_async(input, input, peer, options);
    } else if constexpr (kKind == Kind::kBroadcast) {
      return self.broadcast_async(input, input, peer);
    } else if constexpr (kKind == Kind::kAllgather) {
      return self.allgather_into_async(input, output);
    } else if constexpr (kKind == Kind::kReducescatter) {
      return self.reducescatter_async(input, output, options);
    } else if constexpr (kKind == Kind::kAlltoall) {
      return self.alltoall_async(input, sent, {}, Destination{output, expected});
    } else if constexpr (kKind == Kind::kGather) {
      return self.gather_async(input, peer, {}, Destination{output, expected});
    } else if constexpr (kKind == Kind::kScatter) {
      return self.scatter_async(input, peer, sent, {}, output);
    } else if constexpr (kKind == Kind::kSend) {
      return self.send_async(input, peer, tag);
    } else {
      return self.recv_async(input, peer, tag);
    }
  }

  Communicator& self;
  TensorView input;
  TensorView output{};  // Unless it works in place.
  int peer = 0;
  int tag = 0;
  ReduceOptions options{};
  Counts sent{};
  Counts expected{};
};

// _core.pyi describes the arguments.
template <Kind kKind>
py::object flat_call(Arguments arguments) {
  constexpr bool kHasOutput = traits_of(kKind).gathers || traits_of(kKind).scatters;
  const auto not_flat = [] { return py::reinterpret_borrow<py::object>(Py_NotImplemented); };
  Communicator& self = communicator_in(arguments[0]);
  std::optional<TensorView> input = import_flat(arguments[1], !kHasOutput && kKind != Kind::kSend);
  if (!input || (traits_of(kKind).reduces && input->dtype == DType::kBool)) return not_flat();
  FlatCall call{self, *std::move(input)};
  Operands operands(self, {});
  operands.note(arguments[1], call.input);
  if constexpr (kHasOutput) {
    std::optional<TensorView> output = import_flat(arguments[2], true);
    if (!output) return not_flat();
    const void* own_part = static_cast<std::byte*>(output->data) + self.rank() * call.input.bytes();
    const bool is_own_part = kKind == Kind::kAllgather && call.input.data == own_part;
    if (!is_own_part && share_memory(call.input, *output)) return not_flat();
    call.output = *std::move(output);
    operands.note(arguments[2], call.output);
  }
  call.peer = py::handle(arguments[3]).cast<int>();
  call.read_detail<kKind>(arguments[4]);
  // A later call may have to wait here for an earlier one on the same memory.
  const auto submit = [&] { return without_gil([&] { return call.submit<kKind>(); }); };
  if (arguments[5] == Py_True) {
    return operands.launch(
        true, [&] { call.run<kKind>(); }, submit);
  }
  note_submission();
  Handle handle = submit();
  if (kKind == Kind::kSend && call.input.gpu == kHost && handle.ready()) {
    handle.wait();
    return py::none();
  }
  Pending pending = operands.start([&] { return std::move(handle); });
  pending.handle.detach();
  pending.handle.hurry();
  Output output{py::none(), kKind == Kind::kRecv && call.peer == kAnySource};
  if (output.is_function) {
    output.object = py::cpp_function([handle = pending.handle] { return handle.source(); });
  }
  return number(std::move(pending), std::move(output));
}

template <Kind kKind>
py::object releasing(Arguments arguments) {
  return then_release([&] { return flat_call<kKind>(arguments); });
}

}  // namespace

void bind_flat_calls(py::module_& module) {
  def_fast<releasing<Kind::kAllreduce>, 6>(module, "flat_allreduce");
  def_fast<releasing<Kind::kReduce>, 6>(module, "flat_reduce");
  def_fast<releasing<Kind::kBroadcast>, 6>(module, "flat_broadcast");
  def_fast<releasing<Kind::kAllgather>, 6>(module, "flat_allgather");
  def_fast<releasing<Kind::kReducescatter>, 6>(module, "flat_reducescatter");
  def_fast<releasing<Kind::kAlltoall>, 6>(module, "flat_alltoall");
  def_fast<releasing<Kind::kGather>, 6>(module, "flat_gather");
  def_fast<releasing<Kind::kScatter>, 6>(module, "flat_scatter");
  def_fast<releasing<Kind::kSend>, 6>(module, "flat_send");
  def_fast<releasing<Kind::kRecv>, 6>(module, "flat_recv");
}

}  // namespace ringfuse::bindings

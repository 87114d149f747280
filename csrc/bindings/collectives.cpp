#include "bindings/collectives.h"

#include <pybind11/stl.h>

#include <optional>

#include "bindings/arrays/arrays.h"
#include "bindings/fast_call.h"
#include "bindings/gil.h"
#include "bindings/interpreter.h"
#include "bindings/numbered.h"
#include "bindings/operands.h"
#include "bindings/options.h"
#include "bindings/pending.h"
#include "bindings/refusals.h"

namespace ringfuse::bindings {
namespace {

using Splits = std::optional<std::vector<std::int64_t>>;

// Replaces `array` by `exporter(array)`, unless there is none or it can be read as it is.
TensorView import_or_export(py::object& array, bool writable, py::handle exporter) {
  if (std::optional<TensorView> direct = import_directly(array, writable))
    return *std::move(direct);
  if (!exporter.is_none()) array = exporter(array);
  return import_array(array, writable);
}

// _core.pyi describes the arguments.
py::object allreduce(Arguments arguments) {
  auto& self = communicator_in(arguments[0]);
  auto target = py::reinterpret_borrow<py::object>(arguments[2]);
  const bool in_place = target.ptr() == Py_True;
  const bool blocking = arguments[3] == Py_True;
  ReduceOptions options = unpack(arguments[4]);
  Output output{py::reinterpret_borrow<py::object>(arguments[5]),
                PyMethod_Check(arguments[5]) != 0};
  return then_release([&]() -> py::object {
    auto source = py::reinterpret_borrow<py::object>(arguments[1]);
    TensorView from = import_or_export(source, in_place, arguments[6]);
    TensorView to;
    if (target.is_none()) {
      to = self.allocate_like(from, from.shape);
      const py::object result = py::cast(to, py::return_value_policy::copy);
      output.object = py::reinterpret_steal<py::object>(PyMethod_New(arguments[5], result.ptr()));
    } else if (!in_place) {
      to = import_or_export(target, true, arguments[6]);
    }
    Placement placement;
    placement.add(source, from);
    note_submission();
    const bool is_named = !options.name.empty();
    if (blocking && !placement.blocks_host()) {
      run_blocking(is_named, [&] { self.allreduce(from, in_place ? from : to, options); });
      return output.get();
    }
    std::vector<Pin> memories;
    add_memory(memories, from);
    add_memory(memories, to);
    if (in_place) to = from;
    Pending pending{self.allreduce_async(std::move(from), std::move(to), std::move(options)),
                    std::move(placement), std::move(memories), site_unless(is_named)};
    if (!blocking) return number(std::move(pending), std::move(output));
    pending.wait();
    return output.get();
  });
}

py::tuple reducescatter(Communicator& self, py::handle source, py::handle target, bool blocking,
                        const py::tuple& packed) {
  ReduceOptions options = unpack(packed);
  Operands operands(self, options.name, true);
  const py::object result = operands.add(source, target);
  const auto call = [&](auto method) {
    return (self.*method)(std::move(operands.inputs[0]), std::move(operands.outputs[0]),
                          std::move(options));
  };
  const py::object handle = operands.launch(
      blocking, [&] { call(&Communicator::reducescatter); },
      [&] { return call(&Communicator::reducescatter_async); });
  return py::make_tuple(handle, result);
}

template <bool kScatters>
py::tuple reduce_group(Communicator& self, const py::list& sources, const py::list& targets,
                       bool blocking, const py::tuple& packed) {
  ReduceOptions options = unpack(packed);
  Operands operands(self, options.name, kScatters);
  py::list results;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    results.append(operands.add(sources[i], targets[i]));
  }
  const auto method = kScatters ? &Communicator::grouped_reducescatter_async
                                : &Communicator::grouped_allreduce_async;
  const py::object handle = operands.launch(blocking, [&] {
    return (self.*method)(std::move(operands.inputs), std::move(operands.outputs),
                          std::move(options));
  });
  return py::make_tuple(handle, results);
}

py::object grouped_allreduce_in_place(Arguments arguments) {
  auto& self = communicator_in(arguments[0]);
  py::tuple arrays = py::reinterpret_borrow<py::object>(arguments[1]);
  ReduceOptions options = unpack(arguments[3]);
  Operands operands(self, options.name);
  operands.inputs.reserve(arrays.size());
  for (const py::handle each : arrays) {
    auto array = py::reinterpret_borrow<py::object>(each);
    operands.inputs.push_back(import_or_export(array, true, arguments[4]));
    operands.note(array, operands.inputs.back());
  }
  operands.outputs = operands.inputs;
  const auto submit = [&] {
    return self.grouped_allreduce_async(std::move(operands.inputs), std::move(operands.outputs),
                                        std::move(options));
  };
  if (arguments[2] != Py_True) {
    return then_release([&] { return number(operands.start(submit), {arrays, false}); });
  }
  operands.launch(true, submit);
  return arrays;
}

py::tuple broadcast(Communicator& self, py::handle source, py::handle target, bool blocking,
                    std::string name, int root) {
  Operands operands(self, name);
  const py::object result = operands.add(source, target);
  const auto call = [&](auto method) {
    return (self.*method)(std::move(operands.inputs[0]), std::move(operands.outputs[0]), root,
                          std::move(name));
  };
  const py::object handle = operands.launch(
      blocking, [&] { call(&Communicator::broadcast); },
      [&] { return call(&Communicator::broadcast_async); });
  return py::make_tuple(handle, result);
}

py::tuple reduce(Communicator& self, py::handle source, py::handle target, bool blocking,
                 const py::tuple& packed, int root) {
  ReduceOptions options = unpack(packed);
  Operands operands(self, options.name);
  py::object result = py::none();
  if (target.ptr() == Py_False) {
    operands.outputs.push_back(operands.add_input(source));
  } else {
    result = operands.add(source, target);
  }
  const py::object handle = operands.launch(blocking, [&] {
    return self.reduce_async(operands.inputs[0], operands.outputs[0], root, std::move(options));
  });
  return py::make_tuple(handle, result);
}

Pending allgather(Communicator& self, py::handle source, py::handle target, std::string name) {
  Operands operands(self, name);
  const TensorView& input = operands.add_input(source);
  const std::optional<TensorView> output = operands.add_output(target);
  return operands.start([&] {
    return output ? self.allgather_into_async(input, *output, std::move(name))
                  : self.allgather_async(input, std::move(name));
  });
}

Pending grouped_allgather(Communicator& self, const py::list& sources, std::string name,
                          bool allow_join) {
  Operands operands(self, name);
  for (const py::handle source : sources) operands.add_input(source);
  return operands.start([&] {
    return self.grouped_allgather_async(std::move(operands.inputs), {std::move(name), allow_join});
  });
}

std::optional<Destination> destination_in(std::optional<TensorView> output) {
  return output ? std::optional(Destination{*std::move(output)}) : std::nullopt;
}

Pending alltoall(Communicator& self, py::handle source, py::handle target, std::string name,
                 Splits splits) {
  Operands operands(self, name);
  const TensorView& input = operands.add_input(source);
  const auto output = destination_in(operands.add_output(target));
  return operands.start(
      [&] { return self.alltoall_async(input, std::move(splits), std::move(name), output); });
}

Pending gather(Communicator& self, py::handle source, py::handle target, std::string name,
               int root) {
  Operands operands(self, name);
  const TensorView& input = operands.add_input(source);
  const auto output = destination_in(operands.add_output(target));
  return operands.start([&] { return self.gather_async(input, root, std::move(name), output); });
}

Pending scatter(Communicator& self, py::handle source, py::handle target, std::string name,
                int root, Splits splits) {
  Operands operands(self, name);
  const TensorView& input = operands.add_input(source);
  const std::optional<TensorView> output = operands.add_output(target);
  return operands.start(
      [&] { return self.scatter_async(input, root, std::move(splits), std::move(name), output); });
}

Pending send_message(Communicator& self, py::handle source, int destination, int tag) {
  Operands operands(self, {});
  const TensorView& input = operands.add_input(source);
  return operands.start([&] { return self.send_async(input, destination, tag); });
}

py::tuple receive_message(Communicator& self, py::handle like, py::handle target, int source,
                          int tag) {
  Operands operands(self, {});
  const py::object result = operands.add(like, target);
  return py::make_tuple(
      operands.start([&] { return self.recv_async(operands.outputs[0], source, tag); }), result);
}

std::uint64_t await_completions(Communicator& self, std::uint64_t seen,
                                std::optional<std::int64_t> microseconds) {
  std::optional<std::chrono::microseconds> timeout;
  if (microseconds) timeout.emplace(*microseconds);
  return without_gil([&] { return self.await_completions(seen, timeout); });
}

}  // namespace

void bind_collectives(py::module_& module, CommunicatorClass& communicator) {
  def_fast<allreduce, 7>(module, "allreduce");
  def_fast<grouped_allreduce_in_place, 5>(module, "grouped_allreduce_in_place");
  module.def("encode_name", [](py::handle name) { return py::bytes(encode_name(name)); });
  communicator.def("grouped_allreduce", &reduce_group<false>)
      .def("reducescatter", &reducescatter)
      .def("grouped_reducescatter", &reduce_group<true>)
      .def("share_of", &Communicator::share_of)
      .def("broadcast", &broadcast)
      .def("allgather", &allgather)
      .def("grouped_allgather", &grouped_allgather)
      .def("alltoall", &alltoall)
      .def("reduce", &reduce)
      .def("gather", &gather)
      .def("scatter", &scatter)
      .def("send", &send_message)
      .def("recv", &receive_message)
      .def("set_timeout",
           [](Communicator& self, std::int64_t milliseconds) {
             self.set_timeout(std::chrono::milliseconds(milliseconds));
           })
      .def("barrier", [](Communicator& self) { run_blocking(false, [&] { self.barrier(); }); })
      .def("barrier_async",
           [](Communicator& self) {
             return Pending{.handle = self.barrier_async(), .site = CallSite::current()};
           })
      .def("await_completions", &await_completions)
      .def("join", [](Communicator& self, int gpu) {
        int last = 0;
        run_blocking(false, [&] { last = self.join(gpu); });
        return last;
      });
}

}  // namespace ringfuse::bindings

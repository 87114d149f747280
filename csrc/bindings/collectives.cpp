#include "bindings/collectives.h"

#include <pybind11/stl.h>

#include <optional>

#include "bindings/arrays.h"
#include "bindings/fast_call.h"
#include "bindings/gil.h"
#include "bindings/interpreter.h"
#include "bindings/numbered.h"
#include "bindings/options.h"
#include "bindings/pending.h"
#include "bindings/refusals.h"

namespace ringfuse::bindings {
namespace {

void add_memory(std::vector<Pin>& memories, py::handle array) {
  if (py::object memory = memory_of(array); !memory.is_none())
    memories.push_back({std::move(memory)});
}

CallSite site_unless(bool is_named) { return is_named ? CallSite() : CallSite::current(); }

template <class Run>
void run_blocking(bool is_named, Run run) {
  naming_call_site([=] { return site_unless(is_named); }, [&] { without_gil(run); });
}

// The tensors of one call.
class Operands {
 public:
  Operands(Communicator& communicator, const std::string& name, bool scatters = false)
      : communicator_(communicator), is_named_(!name.empty()), scatters_(scatters) {}

  const TensorView& add_input(py::handle source, bool writable = false) {
    placement.add(source, inputs.emplace_back(import_array(source, writable)));
    add_memory(memories, source);
    return inputs.back();
  }

  // `target` is the output, True for the source itself, or None to have one allocated. Returns
  // the `Result` in that last case, and otherwise None.
  py::object add(py::handle source, py::handle target) {
    const bool in_place = target.ptr() == Py_True;
    const TensorView& input = add_input(source, in_place);
    if (!target.is_none()) {
      outputs.push_back(in_place ? input : import_array(target, true));
      if (!in_place) add_memory(memories, target);
      return py::none();
    }
    std::vector<std::int64_t> shape = input.shape;
    if (scatters_ && !shape.empty()) shape[0] = communicator_.share_of(shape[0]);
    outputs.push_back(communicator_.allocate_like(input, std::move(shape)));
    return py::cast(outputs.back(), py::return_value_policy::copy);
  }

  // Runs the blocking or the asynchronous form of a collective. Gives None or the handle.
  template <class Blocking, class Async>
  py::object launch(bool blocking, Blocking run, Async submit) {
    return then_release([&]() -> py::object {
      if (!blocking) return py::cast(start(submit));
      note_submission();
      if (placement.blocks_host()) {
        Pending{submit(), placement, {}, site_unless(is_named_)}.wait();
      } else {
        run_blocking(is_named_, run);
      }
      return py::none();
    });
  }

  template <class Async>
  py::object launch(bool blocking, Async submit) {
    return launch(
        blocking, [&] { submit().wait(); }, submit);
  }

  template <class Async>
  Pending start(Async submit) {
    note_submission();
    return {submit(), placement, std::move(memories), site_unless(is_named_)};
  }

  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;
  Placement placement;
  std::vector<Pin> memories;

 private:
  Communicator& communicator_;
  bool is_named_;
  bool scatters_;
};

// As `cast`, which would look the type up by its name on every call.
Communicator& communicator_in(py::handle object) {
  static const auto* const type = py::detail::get_type_info(typeid(Communicator));
  py::detail::type_caster_generic caster(type);
  if (!caster.load(object, false)) throw py::type_error("expected a Communicator");
  return *static_cast<Communicator*>(caster.value);
}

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
    if (in_place) to = from;
    Pending pending{self.allreduce_async(std::move(from), std::move(to), std::move(options)),
                    std::move(placement),
                    {},
                    site_unless(is_named)};
    if (!blocking) {
      add_memory(pending.memories, source);
      if (!in_place) add_memory(pending.memories, target);
      return number(std::move(pending), std::move(output));
    }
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

Pending allgather(Communicator& self, py::handle source, std::string name) {
  Operands operands(self, name);
  const TensorView& input = operands.add_input(source);
  return operands.start([&] { return self.allgather_async(input, std::move(name)); });
}

Pending grouped_allgather(Communicator& self, const py::list& sources, std::string name,
                          bool allow_join) {
  Operands operands(self, name);
  for (const py::handle source : sources) operands.add_input(source);
  return operands.start([&] {
    return self.grouped_allgather_async(std::move(operands.inputs), {std::move(name), allow_join});
  });
}

Pending alltoall(Communicator& self, py::handle source,
                 std::optional<std::vector<std::int64_t>> splits, std::string name) {
  Operands operands(self, name);
  const TensorView& input = operands.add_input(source);
  return operands.start(
      [&] { return self.alltoall_async(input, std::move(splits), std::move(name)); });
}

Pending allgather_into(Communicator& self, py::handle source, py::handle target) {
  Operands operands(self, {});
  operands.add(source, target);
  return operands.start(
      [&] { return self.allgather_into_async(operands.inputs[0], operands.outputs[0]); });
}

Pending alltoall_into(Communicator& self, py::handle source, std::vector<std::int64_t> splits,
                      py::handle target, std::vector<std::int64_t> target_splits) {
  Operands operands(self, {});
  operands.add(source, target);
  return operands.start([&] {
    return self.alltoall_into_async(operands.inputs[0], std::move(splits), operands.outputs[0],
                                    std::move(target_splits));
  });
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
  module.def("encode_name", [](py::handle name) { return py::bytes(encode_name(name)); });
  communicator.def("grouped_allreduce", &reduce_group<false>)
      .def("reducescatter", &reducescatter)
      .def("grouped_reducescatter", &reduce_group<true>)
      .def("share_of", &Communicator::share_of)
      .def("broadcast", &broadcast)
      .def("allgather", &allgather)
      .def("grouped_allgather", &grouped_allgather)
      .def("allgather_into", &allgather_into)
      .def("alltoall", &alltoall)
      .def("alltoall_into", &alltoall_into)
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

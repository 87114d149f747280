#include "bindings/collectives.h"

#include <pybind11/stl.h>

#include <optional>

#include "bindings/arrays.h"
#include "bindings/gil.h"
#include "bindings/interpreter.h"

namespace ringfuse::bindings {
namespace {

struct Operands {
  Operands(py::handle array, bool in_place)
      : input(import_array(array, in_place)),
        output(in_place ? input : TensorView::allocate(input.dtype, input.shape)),
        result(in_place ? py::none() : py::cast(output, py::return_value_policy::copy)) {}

  TensorView input;
  TensorView output;
  py::object result;  // None in place.
};

// Lets go of finished operations' arrays on the way out of a call, whichever way that is.
template <class Call>
auto then_release(Call call) {
  try {
    auto result = call();
    release_dropped_objects();
    return result;
  } catch (const std::exception&) {
    release_dropped_objects();
    throw;
  }
}

// Runs one of the two forms of a collective. Gives the handle, or None for the blocking form.
template <class Blocking, class Async>
py::object launch(bool blocking, Blocking run, Async submit) {
  return then_release([&]() -> py::object {
    if (!blocking) return py::cast(submit());
    without_gil(run);
    return py::none();
  });
}

py::tuple allreduce(Communicator& self, py::handle array, bool in_place, bool blocking,
                    std::string name, std::uint8_t op, double prescale, double postscale) {
  Operands operands(array, in_place);
  AllreduceOptions options{std::move(name), ReduceOp(op), prescale, postscale};
  const auto call = [&](auto method) {
    return (self.*method)(std::move(operands.input), std::move(operands.output),
                          std::move(options));
  };
  return py::make_tuple(launch(
                            blocking, [&] { call(&Communicator::allreduce); },
                            [&] { return call(&Communicator::allreduce_async); }),
                        operands.result);
}

py::tuple grouped_allreduce(Communicator& self, const py::list& arrays, bool in_place,
                            bool blocking, std::string name, std::uint8_t op, double prescale,
                            double postscale) {
  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;
  py::list results;
  for (const py::handle array : arrays) {
    Operands operands(array, in_place);
    inputs.push_back(std::move(operands.input));
    outputs.push_back(std::move(operands.output));
    results.append(operands.result);
  }
  AllreduceOptions options{std::move(name), ReduceOp(op), prescale, postscale};
  const auto call = [&](auto method) {
    return (self.*method)(std::move(inputs), std::move(outputs), std::move(options));
  };
  return py::make_tuple(launch(
                            blocking, [&] { call(&Communicator::grouped_allreduce); },
                            [&] { return call(&Communicator::grouped_allreduce_async); }),
                        results);
}

py::tuple broadcast(Communicator& self, py::handle array, bool in_place, bool blocking,
                    std::string name, int root) {
  Operands operands(array, in_place);
  const auto call = [&](auto method) {
    return (self.*method)(std::move(operands.input), std::move(operands.output), root,
                          std::move(name));
  };
  return py::make_tuple(launch(
                            blocking, [&] { call(&Communicator::broadcast); },
                            [&] { return call(&Communicator::broadcast_async); }),
                        operands.result);
}

TensorView allgather(Communicator& self, py::handle array, std::string name) {
  TensorView input = import_array(array, false);
  return then_release([&] {
    return without_gil([&] { return self.allgather(std::move(input), std::move(name)); });
  });
}

}  // namespace

void bind_collectives(py::module_& module, CommunicatorClass& communicator) {
  py::class_<Handle>(module, "Handle")
      .def("poll",
           [](const Handle& self) {
             return then_release([&] { return without_gil([&] { return self.poll(); }); });
           })
      .def("wait",
           [](const Handle& self) {
             then_release([&] {
               without_gil([&] { self.wait(); });
               return true;
             });
           })
      .def("result", &Handle::result);

  communicator.def("allreduce", &allreduce)
      .def("grouped_allreduce", &grouped_allreduce)
      .def("broadcast", &broadcast)
      .def("allgather", &allgather)
      .def("allgather_async",
           [](Communicator& self, py::handle array, std::string name) {
             return self.allgather_async(import_array(array, false), std::move(name));
           })
      .def("barrier", [](Communicator& self) { without_gil([&] { self.barrier(); }); });
}

}  // namespace ringfuse::bindings

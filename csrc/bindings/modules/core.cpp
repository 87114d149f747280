#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/arrays/arrays.h"
#include "bindings/arrays/digests.h"
#include "bindings/arrays/dlpack.h"
#include "bindings/collectives.h"
#include "bindings/faults.h"
#include "bindings/flat_calls.h"
#include "bindings/gil.h"
#include "bindings/interpreter.h"
#include "bindings/joining.h"
#include "bindings/numbered.h"
#include "bindings/pending.h"
#include "bindings/profiling.h"
#include "bindings/refusals.h"
#include "cuda/api.h"
#include "kernels/statistics.h"

namespace ringfuse::bindings {
namespace {

void bind_errors(py::module_& module) {
  // pybind11 tries the last one registered first.
  const py::handle base =
      py::register_exception<Error>(module, "RingfuseError", PyExc_RuntimeError);
  for (const py::handle type : std::initializer_list<py::handle>{
           base, py::register_exception<MismatchError>(module, "MismatchError", base),
           py::register_exception<ShutdownError>(module, "ShutdownError", base)}) {
    type.attr("__module__") = "ringfuse";
  }
  py::register_exception<UnsupportedError>(
      module, "UnsupportedError", py::make_tuple(base, py::handle(PyExc_NotImplementedError)));
}

void bind_gpu_status(py::module_& module) {
  module.def("find_nccl", [] {
    const std::shared_ptr<cuda::Api> api = cuda::load_api();
    return std::pair(api->nccl_version(), api->nccl_path());
  });
  module.def("find_gpus", [] {
    const std::shared_ptr<cuda::Api> api = cuda::load_api();
    std::vector<std::string> gpus;
    for (int gpu = 0; gpu < api->gpu_count(); ++gpu) gpus.push_back(api->identity_of(gpu));
    return gpus;
  });
}

// These keep the GIL: most tensors take microseconds, and taking it back may take milliseconds.
void bind_statistics(py::module_& module) {
  module.def("statistics", [](py::handle array) {
    const auto statistics = then_release([&] { return statistics_of(import_array(array, false)); });
    return py::bytes(reinterpret_cast<const char*>(&statistics), sizeof(statistics));
  });
  module.def("first_non_finite", [](py::handle array) {
    return then_release([&] { return first_non_finite(import_array(array, false)); });
  });
  // False also where a tensor needs exporting, or is not of real floats.
  module.def("known_to_be_finite", [](const py::iterable& arrays) {
    return then_release([&] {
      return std::all_of(arrays.begin(), arrays.end(), [](py::handle array) {
        const std::optional<TensorView> tensor = import_directly(array, false);
        return tensor && has_statistics(*tensor) && !first_non_finite(*tensor);
      });
    });
  });
}

void bind_lifecycle(CommunicatorClass& communicator) {
  communicator.def("rank", &Communicator::rank)
      .def("size", &Communicator::size)
      .def("local_rank", &Communicator::local_rank)
      .def("local_size", &Communicator::local_size)
      .def("cross_rank", &Communicator::cross_rank)
      .def("cross_size", &Communicator::cross_size)
      .def("is_homogeneous", &Communicator::is_homogeneous)
      .def("allocate",
           [](Communicator& self, std::int64_t bytes) {
             return without_gil([&] { return self.allocate(DType::kUInt8, {bytes}); });
           })
      .def("subset",
           [](Communicator& self, const std::vector<int>& ranks) {
             return without_gil([&] { return self.subset(ranks); });
           })
      .def("shutdown", [](Communicator& self) {
        without_gil([&] { self.shutdown(); });
        release_finished_operations();
        release_dropped_objects();
      });
}

void bind_timeline(CommunicatorClass& communicator) {
  communicator
      .def("start_timeline",
           [](Communicator& self, const std::string& path, bool mark_cycles) {
             without_gil([&] { self.start_timeline(path, mark_cycles); });
           })
      .def("stop_timeline", [](Communicator& self) { without_gil([&] { self.stop_timeline(); }); })
      .def("begin_span", &Communicator::begin_span)
      .def("end_span", &Communicator::end_span);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("__version__") = RINGFUSE_VERSION;
  bind_errors(module);
  bind_result(module);
  module.def("relabel_bytes", &relabel_bytes);
  module.def("relabel_gpu", &relabel_gpu);
  module.def("gpu_of_memory", &gpu_of_memory);
  bind_pending(module);
  bind_numbered(module);
  bind_gpu_status(module);
  bind_statistics(module);
  bind_digests(module);
  CommunicatorClass communicator(module, "Communicator");
  bind_joining(module, communicator);
  bind_lifecycle(communicator);
  bind_collectives(module, communicator);
  bind_flat_calls(module);
  bind_refusals(module, communicator);
  bind_timeline(communicator);
  bind_faults(module, communicator);
  bind_profiling(module);
}

}  // namespace ringfuse::bindings

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bench/gpu_bench.h"

namespace ringfuse::bindings {

namespace py = pybind11;
using bench::GpuBench;

PYBIND11_MODULE(_gpu_bench, module) {
  py::module_::import("ringfuse._core");  // For `Communicator` and the errors.
  py::class_<GpuBench>(module, "GpuBench")
      .def(py::init<Communicator&>(), py::keep_alive<1, 2>())
      .def("describe", &GpuBench::describe)
      .def("time_allreduce", &GpuBench::time_allreduce)
      .def("time_gradients", &GpuBench::time_gradients)
      .def("time_packing", &GpuBench::time_packing);
}

}  // namespace ringfuse::bindings

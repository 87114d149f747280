#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bench/allreduce_bench.h"
#include "bindings/gil.h"

namespace ringfuse::bindings {

namespace py = pybind11;

PYBIND11_MODULE(_bench, module) {
  py::module_::import("ringfuse._core");  // For `Communicator` and the errors.
  module.def("mpi_library", &bench::mpi_library);
  module.def("time_allreduce", [](Communicator& communicator, std::size_t count, bool in_place) {
    return without_gil([&] { return bench::time_allreduce(communicator, count, in_place); });
  });
  module.def("time_gradients",
             [](Communicator& communicator, const std::vector<std::size_t>& counts) {
               return without_gil([&] { return bench::time_gradients(communicator, counts); });
             });
}

}  // namespace ringfuse::bindings

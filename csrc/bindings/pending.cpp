#include "bindings/pending.h"

#include <pybind11/stl.h>

#include "bindings/arrays/arrays.h"
#include "bindings/gil.h"
#include "bindings/interpreter.h"

namespace ringfuse::bindings {

void Placement::add(py::handle source, const TensorView& view) {
  if (view.gpu == kHost) return;
  gpu = view.gpu;
  const py::object own = streams_of(source);
  streams = !streams || streams.is(own) ? own : py::none();
}

bool Pending::poll() const {
  return then_release([&] { return without_gil([&] { return handle.poll(); }); });
}

void Pending::wait() const {
  naming_call_site([&] { return site; },
                   [&] {
                     // Of many that fused, most are done, and the GIL is slow to let go of.
                     if (placement.gpu == kHost && handle.ready()) return handle.wait();
                     if (!placement.knows_streams())
                       return without_gil([&] { handle.synchronize(); });
                     Stream stream = current_stream(placement.streams, placement.gpu);
                     without_gil([&] { handle.wait(stream); });
                   });
}

void bind_pending(py::module_& module) {
  py::class_<Pending>(module, "Handle")
      .def("wait",
           [](const Pending& self) {
             then_release([&] {
               self.wait();
               return true;
             });
           })
      .def("source", [](const Pending& self) { return self.handle.source(); })
      .def("result", [](const Pending& self, std::size_t i) { return self.handle.result(i); })
      .def("rows_by_rank",
           [](const Pending& self, std::size_t i) { return self.handle.rows_by_rank(i); });
}

}  // namespace ringfuse::bindings

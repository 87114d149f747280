#include "bindings/faults.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <sys/socket.h>

#include <cerrno>

#include "api/communicator_factory.h"
#include "bindings/gil.h"
#include "core/os/thread.h"
#include "diagnostics/diagnosis.h"

namespace py = pybind11;

namespace ringfuse::bindings {
namespace {

// Needs no GIL, so it goes on whatever the program does, until the process or the socket ends.
void start_heartbeat(int socket, Duration interval) {
  start_thread("ringfuse-beat", [=] {
    while (send(socket, "\n", 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1 || errno == EAGAIN) {
      std::this_thread::sleep_for(interval);
    }
  }).detach();
}

}  // namespace

void bind_faults(py::module_& module, CommunicatorClass& communicator) {
  py::class_<RankState, std::shared_ptr<RankState>>(module, "RankState")
      .def("await_stack_request",
           [](RankState& self) { return without_gil([&] { return self.await_stack_request(); }); })
      .def("offer_stack", &RankState::offer_stack);
  communicator.def("rank_state", &CommunicatorFactory::rank_state_of)
      .def("ended_by_stall", &CommunicatorFactory::ended_by_stall)
      .def("finish_gpu_work",
           [](Communicator& self) {
             return without_gil([&] { return CommunicatorFactory::finish_gpu_work(self); });
           })
      .def("abort", [](Communicator& self, const std::string& reason) {
        without_gil([&] { CommunicatorFactory::abort(self, reason); });
      });
  module.def("check_snapshot", [](const std::string& json) { RankSnapshot::from_json(json); });
  module.def("diagnose", [](const std::vector<std::string>& jsons, Duration at_least) {
    std::vector<RankSnapshot> snapshots;
    snapshots.reserve(jsons.size());
    for (const std::string& json : jsons) snapshots.push_back(RankSnapshot::from_json(json));
    return py::bytes(diagnose(snapshots, at_least));
  });
  module.def("start_heartbeat", &start_heartbeat);
}

}  // namespace ringfuse::bindings

#include "bindings/faults.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <sys/socket.h>

#include <cerrno>

#include "api/communicator_factory.h"
#include "bindings/gil.h"
#include "core/thread.h"
#include "diagnostics/diagnosis.h"

namespace py = pybind11;

namespace ringfuse::bindings {
namespace {

// Needs no GIL, so it goes on whatever the program does, until the process or the socket ends.
void start_pulse(int socket, Duration interval) {
  start_thread("ringfuse-pulse", [=] {
    while (send(socket, "\n", 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1 || errno == EAGAIN) {
      std::this_thread::sleep_for(interval);
    }
  }).detach();
}

}  // namespace

void bind_faults(py::module_& module, CommunicatorClass& communicator) {
  py::class_<Witness, std::shared_ptr<Witness>>(module, "Witness")
      .def("await_stack_request",
           [](Witness& self) { return without_gil([&] { return self.await_stack_request(); }); })
      .def("awaited_labels",
           [](Witness& self) { return without_gil([&] { return self.awaited_labels(); }); })
      .def("offer_stack", &Witness::offer_stack)
      .def("offer_outlook",
           [](Witness& self, const std::vector<std::pair<std::string, std::string>>& conditions,
              std::vector<std::string> upcoming, bool knows_passes) {
             Account::Outlook outlook{true, {}, std::move(upcoming), knows_passes};
             for (const auto& [place, branch] : conditions)
               outlook.conditions.push_back({place, branch});
             self.offer_outlook(std::move(outlook));
           });
  communicator.def("witness", &CommunicatorFactory::witness_of)
      .def("ended_by_stall", &CommunicatorFactory::ended_by_stall)
      .def("abort", [](Communicator& self, const std::string& reason) {
        without_gil([&] { CommunicatorFactory::abort(self, reason); });
      });
  module.def("check_account", [](const std::string& json) { Account::from_json(json); });
  module.def("diagnose", [](const std::vector<std::string>& jsons, Duration at_least) {
    std::vector<Account> accounts;
    accounts.reserve(jsons.size());
    for (const std::string& json : jsons) accounts.push_back(Account::from_json(json));
    return py::bytes(diagnose(accounts, at_least));
  });
  module.def("start_pulse", &start_pulse);
}

}  // namespace ringfuse::bindings

#include "bindings/joining.h"

#include "api/communicator_factory.h"
#include "bindings/arrays/arrays.h"
#include "bindings/gil.h"
#include "bindings/interpreter.h"
#include "transport/launcher.h"
#include "transport/rank_claim.h"

namespace ringfuse::bindings {
namespace {

// A script may use `hvd` and `torch.distributed` on the same tensors.
const std::shared_ptr<MemoryClaims>& claims_of_process() {
  static const auto* const claims = new std::shared_ptr(std::make_shared<MemoryClaims>());
  return *claims;
}

void check_readable(py::handle array) {
  then_release([&] {
    claims_of_process()->check_readable(import_array(array, false));
    return true;
  });
}

Communicator join(const Membership& membership) {
  const std::shared_ptr<Interrupter> interrupter = make_interrupter();
  return without_gil([&] {
    return CommunicatorFactory::from_environment(interrupter, membership, claims_of_process());
  });
}

Communicator join_launched(const py::sequence& ranks, const py::object& mpi_communicator) {
  Membership membership;
  for (const py::handle rank : py::list(ranks)) membership.ranks.push_back(rank.cast<int>());
  if (!mpi_communicator.is_none()) membership.mpi_communicator = mpi_communicator.cast<int>();
  return join(membership);
}

Communicator rendezvous(int rank, int size, const py::function& allgather) {
  const auto through_python = [&](const std::string& mine) {
    const py::gil_scoped_acquire gil;
    return allgather(py::bytes(mine)).cast<std::string>();
  };
  return join({.rendezvous = Rendezvous{rank, size, through_python}});
}

}  // namespace

void bind_joining(py::module_& module, CommunicatorClass& communicator) {
  module.def("claim_rank", &claim_rank);
  module.def("has_torch_launcher", [] { return find_launcher() == Launcher::kTorch; });
  module.def("check_readable", &check_readable);
  communicator
      .def(py::init(&join_launched), py::arg("ranks") = py::tuple(),
           py::arg("mpi_communicator") = py::none())
      .def_static("rendezvous", &rendezvous)
      .def("transport", &Communicator::transport)
      .def("transport_allows_threads", &Communicator::transport_allows_threads);
}

}  // namespace ringfuse::bindings

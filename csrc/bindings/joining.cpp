#include "bindings/joining.h"

#include "bindings/gil.h"
#include "bindings/interpreter.h"

namespace ringfuse::bindings {
namespace {

Communicator join(const Membership& membership) {
  const std::shared_ptr<Interrupter> interrupter = make_interrupter();
  return without_gil([&] { return Communicator::from_environment(interrupter, membership); });
}

Communicator join_launched(const py::sequence& ranks, const py::object& mpi_communicator) {
  Membership membership;
  for (const py::handle rank : py::list(ranks)) membership.ranks.push_back(rank.cast<int>());
  if (!mpi_communicator.is_none()) membership.mpi_communicator = mpi_communicator.cast<int>();
  return join(membership);
}

Communicator meet(int rank, int size, const py::function& allgather) {
  const auto through_python = [&](const std::string& mine) {
    const py::gil_scoped_acquire gil;
    return allgather(py::bytes(mine)).cast<std::string>();
  };
  return join({.rendezvous = Rendezvous{rank, size, through_python}});
}

}  // namespace

void bind_joining(CommunicatorClass& communicator) {
  communicator
      .def(py::init(&join_launched), py::arg("ranks") = py::tuple(),
           py::arg("mpi_communicator") = py::none())
      .def_static("meet", &meet)
      .def("transport", &Communicator::transport)
      .def("transport_allows_threads", &Communicator::transport_allows_threads);
}

}  // namespace ringfuse::bindings

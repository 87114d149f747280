#include "bindings/numbered.h"

#include <optional>
#include <unordered_map>

#include "bindings/fast_call.h"
#include "bindings/interpreter.h"

namespace ringfuse::bindings {
namespace {

struct Entry {
  Pending pending;
  Output output;
};

using Table = std::unordered_map<Py_ssize_t, Entry>;

Table& table() {
  static auto* const instance = new Table;  // Never destroyed: Python may be gone by then.
  return *instance;
}

// No operation has the number 0.
Py_ssize_t number_in(py::handle handle) {
  return PyIndex_Check(handle.ptr()) != 0 ? PyNumber_AsSsize_t(handle.ptr(), nullptr) : 0;
}

// A copy, since another thread may take the entry while this one is without the GIL.
std::optional<Entry> find(Py_ssize_t number) {
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  const auto found = table().find(number);
  return found == table().end() ? std::nullopt : std::optional(found->second);
}

py::object poll(Arguments arguments) {
  if (const auto entry = find(number_in(arguments[0]))) return py::bool_(entry->pending.poll());
  throw py::value_error(py::str("the handle {!r} is unknown, or has been synchronized")
                            .format(py::handle(arguments[0])));
}

// A number that is spent has nothing left to wait for.
py::object ready(Arguments arguments) {
  const auto entry = find(number_in(arguments[0]));
  return py::bool_(!entry || entry->pending.handle.ready());
}

py::object synchronize(Arguments arguments) {
  const Py_ssize_t number = number_in(arguments[0]);
  const std::optional<Entry> entry = find(number);
  if (!entry) return py::none();
  return then_release([&] {
    try {
      entry->pending.wait();
    } catch (const py::error_already_set&) {
      throw;  // From a signal handler: the operation goes on.
    } catch (const std::exception&) {
      table().erase(number);
      throw;
    }
    table().erase(number);
    return entry->output.get();
  });
}

}  // namespace

py::int_ number(Pending pending, Output output) {
  static Py_ssize_t last = 0;
  table().emplace(++last, Entry{std::move(pending), std::move(output)});
  return last;
}

void bind_numbered(py::module_& module) {
  module.def("number", [](Pending pending, py::function output) {
    return number(std::move(pending), {std::move(output), true});
  });
  def_fast<poll, 1>(module, "poll");
  def_fast<ready, 1>(module, "ready");
  def_fast<synchronize, 1>(module, "synchronize");
}

}  // namespace ringfuse::bindings

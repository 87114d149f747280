#include "bindings/numbered.h"

#include <memory>
#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "bindings/arrays/pins.h"
#include "bindings/fast_call.h"
#include "bindings/interpreter.h"
#include "core/node_pool.h"

namespace ringfuse::bindings {
namespace {

struct Entry {
  Pending pending;
  Output output;
  Pins pins{std::move(pending.memories), pending.placement.gpu == kHost};
  unsigned long thread = PyThread_get_thread_ident();
};

using Table = std::pmr::unordered_map<Py_ssize_t, std::shared_ptr<Entry>>;

Table& table() {
  static auto* const instance =
      new Table(new NodePool);  // Never destroyed: Python may be gone by then.
  return *instance;
}

// Their numbers stay valid. They lose their pins once they are complete.
std::vector<std::weak_ptr<Entry>>& abandoned() {
  static auto* const instance = new std::vector<std::weak_ptr<Entry>>;
  return *instance;
}

void unpin_abandoned() {
  std::vector<std::weak_ptr<Entry>> entries = std::exchange(abandoned(), {});
  for (const std::weak_ptr<Entry>& each : entries) {
    const std::shared_ptr<Entry> entry = each.lock();
    if (!entry) continue;
    if (entry->pending.handle.ready()) {
      entry->pins.release();
    } else {
      abandoned().push_back(entry);
    }
  }
}

// An error takes a program out of its loop of waits, and the other handles are lost.
void abandon_those_of_this_thread() {
  const unsigned long thread = PyThread_get_thread_ident();
  for (const auto& [number, entry] : table()) {
    if (entry->thread != thread) continue;
    entry->thread = 0;
    entry->pending.handle.detach();
    abandoned().push_back(entry);
  }
}

// No operation has the number 0.
Py_ssize_t number_in(py::handle handle) {
  return PyIndex_Check(handle.ptr()) != 0 ? PyNumber_AsSsize_t(handle.ptr(), nullptr) : 0;
}

// Shared, since another thread may take the entry while this one is without the GIL.
std::shared_ptr<Entry> find(Py_ssize_t number) {
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  const auto found = table().find(number);
  return found == table().end() ? nullptr : found->second;
}

py::object poll(Arguments arguments) {
  if (const auto entry = find(number_in(arguments[0]))) {
    const bool done = entry->pending.poll();
    if (done) entry->pins.release();
    return py::bool_(done);
  }
  throw py::value_error(py::str("the handle {!r} is unknown, or has been synchronized")
                            .format(py::handle(arguments[0])));
}

// A number that is spent has nothing left to wait for.
py::object ready(Arguments arguments) {
  const auto entry = find(number_in(arguments[0]));
  return py::bool_(!entry || entry->pending.handle.ready());
}

py::object had_all_ranks(Arguments arguments) {
  const auto entry = find(number_in(arguments[0]));
  return py::bool_(entry && entry->pending.handle.had_all_ranks());
}

py::object synchronize(Arguments arguments) {
  const Py_ssize_t number = number_in(arguments[0]);
  const std::shared_ptr<Entry> entry = find(number);
  if (!entry) return py::none();
  return then_release([&] {
    try {
      entry->pending.wait();
    } catch (const py::error_already_set&) {
      throw;  // From a signal handler: the operation goes on.
    } catch (const std::exception&) {
      table().erase(number);
      abandon_those_of_this_thread();
      unpin_abandoned();
      throw;
    }
    table().erase(number);
    unpin_abandoned();
    entry->pins.finish();
    return entry->output.get();
  });
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the allocator passes both on, moved
py::int_ number(Pending pending, Output output) {
  static Py_ssize_t last = 0;
  auto entry =
      std::allocate_shared<Entry>(table().get_allocator(), std::move(pending), std::move(output));
  table().emplace(++last, std::move(entry));
  return last;
}

void release_finished_operations() {
  std::vector<std::shared_ptr<Entry>> entries;
  for (const auto& [number, entry] : table()) entries.push_back(entry);
  for (const std::shared_ptr<Entry>& entry : entries) {
    if (entry->pending.handle.ready()) entry->pins.release();
  }
}

void bind_numbered(py::module_& module) {
  module.def("number", [](Pending pending, py::function output) {
    return number(std::move(pending), {std::move(output), true});
  });
  def_fast<poll, 1>(module, "poll");
  def_fast<ready, 1>(module, "ready");
  def_fast<had_all_ranks, 1>(module, "had_all_ranks");
  def_fast<synchronize, 1>(module, "synchronize");
}

}  // namespace ringfuse::bindings

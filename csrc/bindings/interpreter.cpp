#include "bindings/interpreter.h"

#include <atomic>

namespace ringfuse::bindings {
namespace {

struct Held {
  py::object object;
  Held* next = nullptr;
};

// A list with no lock, which a fork therefore cannot leave locked.
std::atomic<Held*> dropped{nullptr};

Held* spare = nullptr;  // Under the GIL. It saves each small call an allocation.

std::atomic<bool> release_is_scheduled{false};

void schedule_release() {
  if (release_is_scheduled.exchange(true)) return;
  const auto release = [](void* /*unused*/) {
    release_is_scheduled = false;
    release_dropped_objects();
    return 0;
  };
  if (Py_IsInitialized() == 0 || Py_AddPendingCall(release, nullptr) != 0)
    release_is_scheduled = false;
}

class PythonInterrupter final : public Interrupter {
 public:
  void handle_signals() override {
    if (!on_main_thread()) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  bool interrupt_pending() override {
    if (!on_main_thread()) return false;
    const py::gil_scoped_acquire gil;
    if (PyOS_InterruptOccurred() == 0) return false;
    PyErr_SetInterrupt();  // Looking cleared it, and its handler has yet to run.
    return true;
  }

 private:
  // Python runs signal handlers on no other.
  [[nodiscard]] bool on_main_thread() const { return PyThread_get_thread_ident() == main_thread_; }

  unsigned long main_thread_ =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
};

}  // namespace

std::shared_ptr<void> hold(py::object object, bool promptly) {
  Held* held = spare != nullptr ? std::exchange(spare, nullptr) : new Held;
  held->object = std::move(object);
  return std::shared_ptr<Held>(held, [promptly](Held* last) {
    last->next = dropped.load();
    while (!dropped.compare_exchange_weak(last->next, last)) {
    }
    if (promptly) schedule_release();
  });
}

void release_dropped_objects() {
  if (dropped.load() == nullptr) return;
  for (Held* held = dropped.exchange(nullptr); held != nullptr;) {
    const py::object object = std::move(held->object);
    delete std::exchange(spare, std::exchange(held, held->next));
  }
}

std::shared_ptr<Interrupter> make_interrupter() { return std::make_shared<PythonInterrupter>(); }

}  // namespace ringfuse::bindings

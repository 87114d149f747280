#include "bindings/interpreter.h"

#include <array>
#include <atomic>
#include <cstddef>

namespace ringfuse::bindings {
namespace {

// It has room for the control block of its `shared_ptr`, and is used again, so that holding an
// array allocates nothing.
struct Held {
  py::object object;
  bool promptly = false;
  Held* next = nullptr;
  alignas(std::max_align_t) std::array<std::byte, 48> control_block;
};

// A list with no lock, which a fork therefore cannot leave locked.
std::atomic<Held*> dropped{nullptr};

constexpr int kMostSpares = 4096;
Held* spares = nullptr;  // Under the GIL.
int spare_count = 0;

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

// Marks a `shared_ptr` as one of `hold`'s. The object is dropped with the control block.
struct Holds {
  void operator()(Held* /*held*/) const {}
};

template <class T>
struct InHeld {
  using value_type = T;

  explicit InHeld(Held* home) : held(home) {}
  template <class Other>
  explicit InHeld(const InHeld<Other>& other) : held(other.held) {}

  T* allocate(std::size_t /*one*/) const {
    static_assert(sizeof(T) <= sizeof(Held::control_block));
    return reinterpret_cast<T*>(held->control_block.data());
  }
  void deallocate(T* /*control_block*/, std::size_t /*one*/) const {
    const bool promptly = held->promptly;  // Once it is in the list, another thread may take it.
    held->next = dropped.load();
    while (!dropped.compare_exchange_weak(held->next, held)) {
    }
    if (promptly) schedule_release();
  }
  bool operator==(const InHeld&) const = default;

  Held* held;
};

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
  Held* held = spares;
  if (held == nullptr) {
    held = new Held;
  } else {
    spares = held->next;
    --spare_count;
  }
  held->object = std::move(object);
  held->promptly = promptly;
  return {held, Holds(), InHeld<Held>(held)};
}

py::handle held_by(const std::shared_ptr<void>& owner) {
  if (std::get_deleter<Holds>(owner) == nullptr) return py::none();
  return static_cast<Held*>(owner.get())->object;
}

void release_dropped_objects() {
  if (dropped.load() == nullptr) return;
  for (Held* next = dropped.exchange(nullptr); next != nullptr;) {
    Held* const held = std::exchange(next, next->next);
    const py::object object = std::move(held->object);  // Its going may run any Python code.
    if (spare_count == kMostSpares) {
      delete held;
      continue;
    }
    held->next = std::exchange(spares, held);
    ++spare_count;
  }
}

std::shared_ptr<Interrupter> make_interrupter() { return std::make_shared<PythonInterrupter>(); }

}  // namespace ringfuse::bindings

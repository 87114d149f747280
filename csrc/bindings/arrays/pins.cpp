#include "bindings/arrays/pins.h"

#include <pybind11/numpy.h>

#include <array>
#include <unordered_map>
#include <utility>

#include "ringfuse/errors.h"

namespace ringfuse::bindings {
namespace {

// What is needed of torch, looked up once. Never destroyed: Python may be gone by then.
struct Torch {
  static const Torch& get() {
    static const auto* const instance = new Torch;
    return *instance;
  }

  py::object module = py::module_::import("torch");
  py::object type = module.attr("UntypedStorage");
  py::object data_ptr = type.attr("data_ptr");
  py::object nbytes = type.attr("nbytes");
  // Old releases lack these. One that has the first has them all.
  py::object swap = py::getattr(type, "_swap_data_ptr_", py::none());
  py::object resizable = py::getattr(type, "resizable", py::none());
  py::object borrow =
      py::getattr(module.attr("_C"), "_construct_storage_from_data_pointer", py::none());
  py::object cpu = module.attr("device")("cpu");
};

// Quicker than pybind11's call, which builds a tuple.
template <class... Arguments>
py::object call(const py::object& function, const Arguments&... arguments) {
  const std::array<PyObject*, sizeof...(arguments)> pointers{arguments.ptr()...};
  PyObject* result = PyObject_Vectorcall(function.ptr(), pointers.data(), pointers.size(), nullptr);
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace

// Gives a storage's memory to a second storage, and lends it back as memory that cannot be resized.
// One that has ended owns no memory. It stays for the next step, since a keeper is slow to make,
// but goes with its storage: small blocks left behind keep malloc from reusing the large ones.
struct Loan {
  py::object keeper;
  py::object address;
  py::object size;
  py::weakref storage;
  int users = 0;
};

namespace {

class Loans {
 public:
  static Loans& get() {
    static auto* const instance = new Loans;
    return *instance;
  }

  // Operations on views of one storage share a loan. Null if it cannot be resized anyway.
  // NOLINTNEXTLINE(misc-no-recursion): once
  Loan* begin(const py::object& storage, const py::object& address) {
    const auto found = loans_.find(storage.ptr());
    Loan* const loan = found == loans_.end() ? nullptr : &found->second;
    if (loan != nullptr && loan->users > 0) {
      ++loan->users;
      return loan;
    }
    const Torch& torch = Torch::get();
    if (torch.swap.is_none() || call(torch.resizable, storage).ptr() != Py_True) return nullptr;
    const py::object size = call(torch.nbytes, storage);
    if (loan == nullptr || !loan->address.equal(address) || !loan->size.equal(size)) {
      // Making one can start a collection, and so let another thread in: hence the second look.
      Loan spare{call(torch.borrow, address, torch.cpu, size), address, size, watch(storage)};
      if (Loan& now = loans_[storage.ptr()]; now.users == 0) std::swap(now, spare);
      return begin(storage, address);
    }
    call(torch.swap, storage, loan->keeper);
    loan->users = 1;
    return loan;
  }

  // `share_memory_` moves a storage without resizing it. Then the keeper frees the old memory.
  void end(Loan& loan, const py::object& storage, const py::object& address) {
    if (--loan.users > 0) return;
    if (address.equal(loan.address)) {
      call(Torch::get().swap, storage, loan.keeper);
    } else {
      loans_.erase(storage.ptr());
    }
  }

 private:
  // By hand, since pybind11 takes longer to make a function than torch does a keeper.
  static py::weakref watch(const py::object& storage) {
    static PyMethodDef forget{"forget",
                              [](PyObject* key, PyObject* /*reference*/) {
                                get().loans_.extract(static_cast<PyObject*>(PyLong_AsVoidPtr(key)));
                                return py::none().release().ptr();
                              },
                              METH_O, nullptr};
    const py::int_ key(reinterpret_cast<std::uintptr_t>(storage.ptr()));
    const auto callback = py::reinterpret_steal<py::object>(PyCFunction_New(&forget, key.ptr()));
    if (!callback) throw py::error_already_set();
    return py::weakref(storage, callback);
  }

  std::unordered_map<PyObject*, Loan> loans_;  // By storage.
};

// NumPy never resizes an array that has a weak reference, even with `refcheck=False`.
py::weakref pin_numpy(const py::object& array) {
  const py::object base = py::reinterpret_borrow<py::array>(array).base();
  return py::weakref(py::handle(base && py::isinstance<py::array>(base) ? base : array));
}

}  // namespace

Pins::Pins(std::vector<Pin> pins, bool on_host) : pins_(std::move(pins)) {
  for (auto& [holder, address, loan] : pins_) {
    if (py::isinstance<py::array>(holder)) {
      holder = pin_numpy(holder);
      continue;
    }
    address = call(Torch::get().data_ptr, holder);
    // A GPU's allocator would no longer know a lent storage in `record_stream`.
    if (on_host) loan = Loans::get().begin(holder, address);
  }
}

void Pins::release() {
  std::vector<Pin> pins = std::exchange(pins_, {});  // Dropping an object can let a thread in.
  for (auto& [holder, address, loan] : pins) {
    if (!address) {
      holder = {};
      continue;
    }
    const py::object now = call(Torch::get().data_ptr, holder);
    moved_ |= !now.equal(address);
    if (loan != nullptr) Loans::get().end(*std::exchange(loan, nullptr), holder, now);
  }
  pins_ = std::move(pins);
}

void Pins::finish() {
  release();
  pins_.clear();
  if (!moved_) return;
  throw UnsupportedError(
      "a tensor's storage was resized or moved while an operation on it was pending, so the "
      "result is lost; synchronize before you resize a tensor or call share_memory_");
}

}  // namespace ringfuse::bindings

#include "bindings/pins.h"

#include <pybind11/numpy.h>

#include <unordered_map>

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
  py::object resizable = type.attr("resizable");
  py::object swap = py::getattr(type, "_swap_data_ptr_", py::none());  // Only in recent releases.
  py::object borrow = module.attr("_C").attr("_construct_storage_from_data_pointer");
  py::object cpu = module.attr("device")("cpu");
  py::str device_name{"device"};
};

// Gives a storage's memory to a second storage, and lends it back as memory that cannot be resized.
// Not for a GPU's: its allocator would no longer know the storage in `record_stream`.
class StoragePin {
 public:
  // Operations on views of one storage share its pin. Null if it needs none, or can have none.
  static std::shared_ptr<StoragePin> of(const py::object& storage, const py::object& address) {
    const Torch& torch = Torch::get();
    if (const auto found = all().find(storage.ptr()); found != all().end())
      return found->second.lock();
    if (torch.swap.is_none() || torch.resizable(storage).ptr() != Py_True ||
        !torch.cpu.equal(storage.attr(torch.device_name))) {
      return nullptr;
    }
    auto pin = std::make_shared<StoragePin>(storage, address);
    all().emplace(storage.ptr(), pin);
    return pin;
  }

  StoragePin(py::object storage, py::object address)
      : storage_(std::move(storage)), address_(std::move(address)) {
    const Torch& torch = Torch::get();
    keeper_ = torch.borrow(address_, torch.cpu, torch.nbytes(storage_));
    torch.swap(storage_, keeper_);
  }
  StoragePin(const StoragePin&) = delete;
  StoragePin& operator=(const StoragePin&) = delete;

  ~StoragePin() {  // NOLINT(bugprone-exception-escape): both calls have worked on it before
    all().erase(storage_.ptr());
    const Torch& torch = Torch::get();
    // `share_memory_` gives a storage new memory without resizing it.
    if (torch.data_ptr(storage_).equal(address_)) torch.swap(storage_, keeper_);
  }

 private:
  static std::unordered_map<PyObject*, std::weak_ptr<StoragePin>>& all() {
    static auto* const pins = new std::unordered_map<PyObject*, std::weak_ptr<StoragePin>>;
    return *pins;
  }

  py::object storage_;
  py::object address_;
  py::object keeper_;
};

// NumPy never resizes an array that has a weak reference, even with `refcheck=False`.
std::shared_ptr<void> pin_numpy(const py::object& array) {
  const py::object base = py::reinterpret_borrow<py::array>(array).base();
  return std::make_shared<py::weakref>(
      py::handle(base && py::isinstance<py::array>(base) ? base : array));
}

}  // namespace

Pins::Pins(const std::vector<py::object>& memories) {
  for (const py::object& memory : memories) {
    if (py::isinstance<py::array>(memory)) {
      pins_.push_back(pin_numpy(memory));
      continue;
    }
    py::object address = Torch::get().data_ptr(memory);
    if (auto pin = StoragePin::of(memory, address)) pins_.push_back(std::move(pin));
    storages_.push_back({memory, std::move(address)});
  }
}

void Pins::check() const {
  for (const auto& [storage, address] : storages_) {
    if (Torch::get().data_ptr(storage).equal(address)) continue;
    throw UnsupportedError(
        "a tensor's storage was resized or moved while an operation on it was pending, so the "
        "result is lost; synchronize before you resize a tensor or call share_memory_");
  }
}

}  // namespace ringfuse::bindings

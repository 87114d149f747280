#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

// Holding an array does not hold its memory: torch and NumPy can both resize it, which frees it.
// All of this needs the GIL.
namespace ringfuse::bindings {

namespace py = pybind11;

// Keeps the memory of an asynchronous operation from being resized, where its library allows.
class Pins {
 public:
  // Each of `memories` is a NumPy array, or a storage of torch's.
  explicit Pins(const std::vector<py::object>& memories);

  // Lets the memory be resized again.
  void release() { pins_.clear(); }
  // Throws if a storage has moved all the same, as one on a GPU can.
  void check() const;

 private:
  struct Storage {
    py::object storage;
    py::object address;
  };

  std::vector<Storage> storages_;
  std::vector<std::shared_ptr<void>> pins_;
};

}  // namespace ringfuse::bindings

#pragma once

#include <pybind11/pybind11.h>

#include <vector>

// Holding an array does not hold its memory: torch and NumPy can both resize it, which frees it.
// All of this needs the GIL.
namespace ringfuse::bindings {

namespace py = pybind11;

struct Loan;

struct Pin {
  py::object holder;  // A storage of torch's; or a NumPy array, and then a weak reference to it.
  py::object address;
  Loan* loan = nullptr;
};

// Keeps the memory of an asynchronous operation from being resized, where its library allows.
class Pins {
 public:
  // Each pin comes with only its holder.
  Pins(std::vector<Pin> pins, bool on_host);
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() { release(); }  // NOLINT(bugprone-exception-escape): its calls worked when it pinned

  // Lets the memory be resized again.
  void release();
  // The same, at the wait. Throws if a storage has moved all the same, as one on a GPU can.
  void finish();

 private:
  std::vector<Pin> pins_;
  bool moved_ = false;
};

}  // namespace ringfuse::bindings

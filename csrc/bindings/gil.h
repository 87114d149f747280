#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>
#include <optional>
#include <type_traits>

namespace ringfuse::bindings {

// When the interpreter is exiting, taking the GIL back ends a daemon thread by unwinding it, which
// would release its callers' Python objects without the GIL. So the thread stays here instead.
inline void take_gil_back(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) pause();
  }
}

// Not `gil_scoped_release`, since unwinding out of a destructor aborts the process.
template <class Work>
auto without_gil(Work work) {
  if constexpr (std::is_void_v<decltype(work())>) {
    without_gil([&] {
      work();
      return true;
    });
  } else {
    std::optional<decltype(work())> result;
    std::exception_ptr error;
    PyThreadState* state = PyEval_SaveThread();
    try {
      result.emplace(work());
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    take_gil_back(state);
    if (error) std::rethrow_exception(error);
    return std::move(*result);
  }
}

}  // namespace ringfuse::bindings

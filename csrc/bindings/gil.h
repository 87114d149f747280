#pragma once

#include <pybind11/pybind11.h>

#include <exception>
#include <optional>
#include <type_traits>

namespace ringfuse::bindings {

// Not `gil_scoped_release`: when the interpreter is exiting, taking the GIL back ends a daemon
// thread by unwinding it, and unwinding out of a destructor aborts the process.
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
    PyEval_RestoreThread(state);
    if (error) std::rethrow_exception(error);
    return std::move(*result);
  }
}

}  // namespace ringfuse::bindings

#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "ringfuse/errors.h"

namespace ringfuse::bindings {

namespace py = pybind11;

// The line of the program's own that made a call. "allreduce.noname.7" alone would not find it.
class CallSite {
 public:
  // Of the running call. Empty if only libraries are on this thread's stack.
  static CallSite current();

  // " (called at train.py:12)", or nothing.
  [[nodiscard]] std::string suffix() const;

 private:
  py::object file_;
  int line_ = 0;
};

// Runs `call`, and ends the message of its operation's error with the `CallSite` from `find_site`.
template <class FindSite, class Call>
void naming_call_site(FindSite find_site, Call call) {
  try {
    call();
  } catch (const MismatchError& error) {
    throw MismatchError(error.what() + find_site().suffix());
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(error.what() + find_site().suffix());
  } catch (const ShutdownError& error) {
    throw ShutdownError(error.what() + find_site().suffix());
  }
}

}  // namespace ringfuse::bindings

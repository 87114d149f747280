#pragma once

#include <stdexcept>

#include "ringfuse/export.h"

namespace ringfuse {

/// A failure at run time. Bad arguments and settings are `std::invalid_argument` instead.
class RINGFUSE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The ranks disagreed about one operation. It failed on all of them, its outputs are untouched,
/// and the communicator still works.
class RINGFUSE_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// The operation cannot run on these ranks, as Adasum cannot on three. The communicator still
/// works.
class RINGFUSE_API UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// A rank shut down, died or gave up. The communicator is finished, and the outputs of the failed
/// operation are unspecified.
class RINGFUSE_API ShutdownError : public Error {
 public:
  using Error::Error;
};

}  // namespace ringfuse

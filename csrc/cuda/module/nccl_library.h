#pragma once

#include <string>

#include "cuda/module/nccl_abi.h"

namespace ringfuse::cuda::nccl {

struct Library : Functions {
  // Throws unless `result` is a success, or one that is still in progress.
  void check(Result result, const char* call) const;

  int version = 0;
  std::string path;
};

// Loads NCCL at the first call that finds one. Throws an `Error` with the fix otherwise.
const Library& library();

}  // namespace ringfuse::cuda::nccl

#include "cuda/api.h"

#include <dlfcn.h>

#include "core/os/module.h"
#include "core/text.h"

namespace ringfuse::cuda {

std::shared_ptr<Api> load_api() {
  void* entry = find_in_module("libringfuse_cuda.so", "ringfuse_cuda_api", RTLD_NOW | RTLD_LOCAL);
  if (entry == nullptr) {
    throw Error(cat("Ringfuse's CUDA module did not load (", dlerror(),
                    "). Install the CUDA toolkit, put nvcc on the PATH, and reinstall Ringfuse."));
  }
  // The module's one object lives as long as the process.
  return {std::shared_ptr<void>(), reinterpret_cast<Api* (*)()>(entry)()};
}

}  // namespace ringfuse::cuda

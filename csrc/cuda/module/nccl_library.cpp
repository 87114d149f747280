#include "cuda/module/nccl_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "core/text.h"

namespace ringfuse::cuda::nccl {
namespace {

std::string with_fix(const std::string& problem) {
  return cat(problem, ". Run `pip install --upgrade nvidia-nccl-cu", CUDART_VERSION / 1000,
             "`, or set RINGFUSE_NCCL_LIBRARY to the path of a libnccl.so.2 of 2.14 or later.");
}

Library load() {
  // By this name the loader gives the copy that the process has already, if any. Otherwise it
  // searches LD_LIBRARY_PATH, the wheel's folder, which is this module's run path, and the system.
  const char* chosen = std::getenv("RINGFUSE_NCCL_LIBRARY");
  void* handle = dlopen(chosen != nullptr && *chosen != 0 ? chosen : "libnccl.so.2", RTLD_NOW);
  if (handle == nullptr) throw Error(with_fix(cat("NCCL did not load (", dlerror(), ')')));

  Library found;
#define RINGFUSE_FIND(name, ...) \
  found.name = reinterpret_cast<decltype(found.name)>(dlsym(handle, "nccl" #name));
  RINGFUSE_NCCL_FUNCTIONS(RINGFUSE_FIND)
#undef RINGFUSE_FIND
  Dl_info file{};
  if (dladdr(reinterpret_cast<void*>(found.GetVersion), &file) == 0) {
    throw Error(with_fix("the library that was loaded as NCCL has no ncclGetVersion"));
  }
  found.path = std::filesystem::path(file.dli_fname).lexically_normal();
  found.GetVersion(&found.version);
  if (found.version < kOldestVersion) {
    throw Error(
        with_fix(cat(found.path, " is too old an NCCL: its version code is ", found.version)));
  }
  return found;
}

}  // namespace

void Library::check(Result result, const char* call) const {
  if (result == Result::kSuccess) return;
  if (result == Result::kInProgress) {
    throw Error("NCCL_COMM_BLOCKING=0 is set, and Ringfuse needs blocking communicators: unset it");
  }
  const std::string detail = GetLastError(nullptr);
  // NCCL has one code for all of CUDA's errors.
  const std::string advice = cat(". If the GPU is out of memory: ", kOutOfMemoryAdvice);
  throw Error(cat(call, " failed: ", GetErrorString(result), detail.empty() ? "" : ": ", detail,
                  result == Result::kCudaError ? advice : ""));
}

const Library& library() {
  // Never destroyed: other threads may still use it while the process exits.
  static const Library* const kLoaded = new Library(load());
  return *kLoaded;
}

}  // namespace ringfuse::cuda::nccl

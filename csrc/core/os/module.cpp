#include "core/os/module.h"

#include <dlfcn.h>

#include <filesystem>

namespace ringfuse {

void* find_in_module(const char* file, const char* function, int flags) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&find_in_module), &library);
  void* module =
      dlopen(std::filesystem::path(library.dli_fname).replace_filename(file).c_str(), flags);
  return module == nullptr ? nullptr : dlsym(module, function);
}

}  // namespace ringfuse

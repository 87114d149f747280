#pragma once

namespace ringfuse {

// Loads a module that lies beside the library, for good, and finds a function in it. After a null,
// `dlerror` says why. `flags` are for `dlopen`.
void* find_in_module(const char* file, const char* function, int flags);

}  // namespace ringfuse

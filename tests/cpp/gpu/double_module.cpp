// The double in the place of the CUDA module, for a Python job. Each rank has one of its own, in
// which the other ranks give what this one does.
#include <gtest/gtest.h>
#include <unistd.h>

#include "core/text.h"
#include "gpu/gpu_double.h"

namespace {

using ringfuse::test::GpuDouble;

GpuDouble& gpus() {
  static auto* const kGpus = new std::shared_ptr<GpuDouble>([] {
    auto made = std::make_shared<GpuDouble>();
    made->mirrors_peers = true;
    made->ranks[0] = {.identity = ringfuse::cat(getpid()), .gpus = 2, .gpu_of_memory = 1};
    return made;
  }());
  return **kGpus;
}

std::function<void()> release;

}  // namespace

extern "C" {

RINGFUSE_API ringfuse::cuda::Api* ringfuse_cuda_api() {
  static const auto* const kApi = new std::shared_ptr(gpus().api_for(0));
  return kApi->get();
}

RINGFUSE_API int double_calls(const char* name) { return gpus().calls(0, name); }
RINGFUSE_API int double_count(const char* what) { return gpus().count(0, what); }
RINGFUSE_API int double_saw_a_broken_rule() { return int(testing::Test::HasFailure()); }

RINGFUSE_API ringfuse::Stream double_hold_new_stream() {
  ringfuse::Stream stream = gpus().make_stream(0);
  release = gpus().hold(stream);
  return stream;
}

RINGFUSE_API void double_release_stream() { release(); }
}

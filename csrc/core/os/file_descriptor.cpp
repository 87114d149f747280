#include "core/os/file_descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <vector>

namespace ringfuse {
namespace {

// `fork` is process-wide, so this has to be too.
struct Registry {
  std::mutex mutex;
  std::vector<int> descriptors;
  std::atomic<std::uint32_t> generation{0};
};

Registry& registry() {
  // Never destroyed: descriptors may be closed by other static destructors.
  static Registry* const instance = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     for (const int fd : registry().descriptors) close(fd);
                     registry().descriptors.clear();
                     ++registry().generation;
                     registry().mutex.unlock();
                   });
    return new Registry;
  }();
  return *instance;
}

}  // namespace

FileDescriptor::FileDescriptor(int fd) : fd_(fd) {
  if (fd_ < 0) return;
  const std::lock_guard lock(registry().mutex);
  registry().descriptors.push_back(fd_);
}

FileDescriptor::~FileDescriptor() {
  if (fd_ < 0) return;
  const std::lock_guard lock(registry().mutex);
  if (std::erase(registry().descriptors, fd_) > 0) close(fd_);
}

std::uint32_t fork_generation() { return registry().generation.load(std::memory_order_relaxed); }

}  // namespace ringfuse

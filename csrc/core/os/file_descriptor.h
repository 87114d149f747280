#pragma once

#include <cstdint>
#include <utility>

namespace ringfuse {

// Owns a descriptor. A forked child closes its copy at once: otherwise a data loader's workers
// would keep a dead rank's sockets open, and hide its death.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int fd);  // A negative `fd` makes an empty one.
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Differs between a process and the children that it forks after the first call.
std::uint32_t fork_generation();

}  // namespace ringfuse

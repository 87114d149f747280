#pragma once

#include <cstddef>

#include "core/os/file_descriptor.h"

namespace ringfuse {

// Takes the pages now, which turns a shortage into an error here, and not a SIGBUS later.
void reserve_pages(const FileDescriptor& file, std::size_t offset, std::size_t bytes);

// An anonymous file of zeros. It takes no room in /dev/shm, and goes when its last user does.
FileDescriptor create_memory_file(std::size_t bytes);

// Mapped memory that starts as zeros. Forked children do not inherit it.
class Segment {
 public:
  // Shared with whoever else maps `file`; private if `file` is empty.
  Segment(FileDescriptor file, std::size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] const FileDescriptor& file() const { return file_; }

 private:
  FileDescriptor file_;
  std::byte* data_;
  std::size_t bytes_;
};

}  // namespace ringfuse

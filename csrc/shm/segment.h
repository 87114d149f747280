#pragma once

#include <cstddef>

#include "core/file_descriptor.h"

namespace ringfuse {

// An anonymous file of zeros. It takes no room in /dev/shm, and goes when its last user does.
FileDescriptor create_memory_file(std::size_t bytes);

// Mapped memory that starts as zeros. Forked children do not inherit it.
class Segment {
 public:
  // Shared with whoever else maps `file`; private if `file` is empty.
  Segment(const FileDescriptor& file, std::size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  std::size_t bytes_;
};

}  // namespace ringfuse

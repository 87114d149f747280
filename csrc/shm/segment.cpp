#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {

void reserve_pages(const FileDescriptor& file, std::size_t offset, std::size_t bytes) {
  do {
    errno = posix_fallocate(file.get(), off_t(offset), off_t(bytes));
  } while (errno == EINTR);
  if (errno != 0) throw Error(with_errno("cannot allocate shared memory"));
}

FileDescriptor create_memory_file(std::size_t bytes) {
  FileDescriptor file(memfd_create("ringfuse", MFD_CLOEXEC));
  if (!file) throw Error(with_errno("cannot create shared memory"));
  reserve_pages(file, 0, bytes);
  return file;
}

Segment::Segment(FileDescriptor file, std::size_t bytes) : file_(std::move(file)), bytes_(bytes) {
  const int flags = file_ ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file_.get(), 0);
  if (address == MAP_FAILED) throw Error(with_errno("cannot map shared memory"));
  madvise(address, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(address);
}

Segment::~Segment() { munmap(data_, bytes_); }

}  // namespace ringfuse

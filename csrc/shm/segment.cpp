#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {

FileDescriptor create_memory_file(std::size_t bytes) {
  FileDescriptor file(memfd_create("ringfuse", MFD_CLOEXEC));
  if (!file) throw Error(with_errno("cannot create shared memory"));
  // Taking the pages now turns a shortage into an error here, and not a SIGBUS later.
  do {
    errno = posix_fallocate(file.get(), 0, off_t(bytes));
  } while (errno == EINTR);
  if (errno != 0) throw Error(with_errno("cannot allocate shared memory"));
  return file;
}

Segment::Segment(const FileDescriptor& file, std::size_t bytes) : bytes_(bytes) {
  const int flags = file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file.get(), 0);
  if (address == MAP_FAILED) throw Error(with_errno("cannot map shared memory"));
  madvise(address, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(address);
}

Segment::~Segment() { munmap(data_, bytes_); }

}  // namespace ringfuse

#include "shm/heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <new>

#include "core/os/cgroup.h"
#include "core/range.h"
#include "core/strided.h"
#include "core/text.h"
#include "ringfuse/errors.h"
#include "shm/host_group.h"

namespace ringfuse {
namespace {

std::size_t whole_pages(std::size_t bytes) {
  const auto page = std::size_t(getpagesize());
  return divide_up(bytes, page) * page;
}

void* map(const FileDescriptor& file, std::size_t offset, std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), off_t(offset));
  if (data == MAP_FAILED) {
    throw Error(
        with_errno("cannot map shared memory (each tensor counts against vm.max_map_count)"));
  }
  return data;
}

struct flock lock_at(std::size_t offset, short type) {
  struct flock lock {};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = off_t(offset);
  lock.l_len = 1;
  return lock;
}

// The lock belongs to an open file that only the mapping holds, so it lasts until this process and
// all its forked children have unmapped the place.
void* map_and_lock(const FileDescriptor& file, std::size_t offset, std::size_t bytes) {
  const FileDescriptor own(open(cat("/proc/self/fd/", file.get()).c_str(), O_RDWR | O_CLOEXEC));
  struct flock lock = lock_at(offset, F_RDLCK);
  if (!own || fcntl(own.get(), F_OFD_SETLK, &lock) != 0) {
    throw Error(with_errno("cannot open shared memory through /proc/self/fd"));
  }
  return map(own, offset, bytes);
}

bool is_still_mapped(const FileDescriptor& file, std::size_t offset) {
  struct flock lock = lock_at(offset, F_WRLCK);
  return fcntl(file.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace

std::shared_ptr<void> Heap::allocate(std::size_t bytes) {
  // The kernel refuses private memory beyond the host's, but not a file. Beyond a quota it kills.
  static const double most_bytes =
      std::min(double(sysconf(_SC_PHYS_PAGES)) * getpagesize(), memory_quota());
  if (double(bytes) >= most_bytes) throw std::bad_alloc();
  const Place place = take_place(whole_pages(std::max<std::size_t>(bytes, 1)));
  void* data = nullptr;
  try {
    // That makes the file long enough. The other pages come when they are first touched.
    reserve_pages(file(), place.offset + place.bytes - 1, 1);
    data = map_and_lock(file(), place.offset, place.bytes);
  } catch (const Error&) {
    release(nullptr, place);
    throw;
  }
  std::shared_ptr<void> owner(
      data, [heap = shared_from_this(), place](void* freed) { heap->release(freed, place); });
  const std::lock_guard lock(mutex_);
  allocations_[static_cast<std::byte*>(data)] = place;
  in_use_ = true;
  return owner;
}

Heap::Place Heap::take_place(std::size_t bytes) {
  const std::size_t room = std::bit_ceil(bytes);  // What is left over has no pages.
  const std::lock_guard lock(mutex_);
  reclaim();
  if (const auto vacant = vacant_.extract(room)) return {vacant.mapped(), bytes};
  return {whole_pages(segment_->bytes()) + preamble_of(*segment_).heap_bytes.fetch_add(room),
          bytes};
}

void Heap::release(void* data, Place place) {
  if (fork_generation() != fork_generation_) {
    munmap(data, place.bytes);
    return;  // The place is still the parent's.
  }
  const std::lock_guard lock(mutex_);
  if (data != nullptr) munmap(data, place.bytes);
  allocations_.erase(static_cast<std::byte*>(data));
  in_use_ = !allocations_.empty();
  freed_.push_front(place);
  reclaim();
}

// Stops at the first place that a forked child still maps, which then goes last.
void Heap::reclaim() {
  while (!freed_.empty()) {
    const Place place = freed_.front();
    freed_.pop_front();
    if (is_still_mapped(file(), place.offset)) return freed_.push_back(place);
    fallocate(file().get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, off_t(place.offset),
              off_t(place.bytes));
    vacant_.emplace(std::bit_ceil(place.bytes), place.offset);
  }
}

std::optional<std::size_t> Heap::offset_of(std::span<const std::byte> run) const {
  const std::lock_guard lock(mutex_);
  const auto after = allocations_.upper_bound(run.data());
  if (after == allocations_.begin()) return std::nullopt;
  const auto& [start, place] = *std::prev(after);
  const auto inside = std::size_t(run.data() - start);
  if (inside + run.size() > place.bytes) return std::nullopt;
  return place.offset + inside;
}

void Heap::unshare(const TensorView& tensor) const {
  auto* data = static_cast<std::byte*>(tensor.data);
  if (tensor.count() == 0 || !is_dense(tensor) || !offset_of({data, tensor.bytes()})) return;
  const std::size_t before = reinterpret_cast<std::uintptr_t>(data) % getpagesize();
  const std::size_t bytes = whole_pages(before + tensor.bytes());
  void* copy = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return;  // The job has failed already, and must still report why.
  std::memcpy(copy, data - before, bytes);
  mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, data - before);
}

std::byte* HeapView::map_up_to(std::size_t end) {
  if (end > mapped_bytes_) {
    const std::size_t bytes = std::bit_ceil(whole_pages(end));
    mapping_ = {map(heap_->file(), 0, bytes), [bytes](void* data) { munmap(data, bytes); }};
    madvise(mapping_.get(), bytes, MADV_DONTFORK);
    mapped_bytes_ = bytes;
  }
  return static_cast<std::byte*>(mapping_.get());
}

}  // namespace ringfuse

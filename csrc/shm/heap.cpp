#include "shm/heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <new>

#include "core/range.h"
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
  if (data == MAP_FAILED) throw Error(with_errno("cannot map shared memory"));
  return data;
}

}  // namespace

std::shared_ptr<void> Heap::allocate(std::size_t bytes) {
  // The kernel would go on taking pages until it had to end a process.
  if (bytes / getpagesize() >= std::size_t(sysconf(_SC_PHYS_PAGES))) throw std::bad_alloc();
  const Place place = take_place(whole_pages(std::max<std::size_t>(bytes, 1)));
  void* data = nullptr;
  try {
    reserve_pages(file(), place.offset, place.bytes);
    data = map(file(), place.offset, place.bytes);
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
  if (const auto vacant = vacant_.extract(room)) return {vacant.mapped(), bytes};
  return {whole_pages(segment_->bytes()) + preamble_of(*segment_).heap_bytes.fetch_add(room),
          bytes};
}

void Heap::release(void* data, Place place) {
  if (fork_generation() != fork_generation_) return;  // The pages are still the parent's.
  fallocate(file().get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, off_t(place.offset),
            off_t(place.bytes));
  const std::lock_guard lock(mutex_);
  if (data != nullptr) munmap(data, place.bytes);
  allocations_.erase(static_cast<std::byte*>(data));
  in_use_ = !allocations_.empty();
  vacant_.emplace(std::bit_ceil(place.bytes), place.offset);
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

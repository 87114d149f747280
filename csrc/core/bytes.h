#pragma once

#include <cstddef>
#include <span>
#include <type_traits>

namespace ringfuse {

// Plain records travel between ranks as their bytes: all ranks run the same build.
template <class Record>
std::span<const std::byte> bytes_of(const Record& record) {
  static_assert(std::is_trivially_copyable_v<Record>);
  return std::as_bytes(std::span(&record, 1));
}

template <class Record>
std::span<std::byte> writable_bytes_of(Record& record) {
  static_assert(std::is_trivially_copyable_v<Record>);
  return std::as_writable_bytes(std::span(&record, 1));
}

}  // namespace ringfuse

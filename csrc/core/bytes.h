#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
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

template <class Record>
void append_record(std::string& text, const Record& record) {
  text.append(reinterpret_cast<const char*>(bytes_of(record).data()), sizeof record);
}

// Takes what `append_record` wrote from the front of `text`.
template <class Record>
Record take_record(std::string_view& text) {
  Record record{};
  text.remove_prefix(
      text.copy(reinterpret_cast<char*>(writable_bytes_of(record).data()), sizeof record));
  return record;
}

}  // namespace ringfuse

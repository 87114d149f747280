#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "ops/operation.h"

namespace ringfuse {

// A rank's latest submissions to one process set. Recording allocates nothing, and reads no clock.
class FlightRecorder {
 public:
  void record(const OpDescriptor& descriptor, std::uint64_t number, std::string_view name) {
    Entry& entry = entries_[count_++ % entries_.size()];
    entry.number = number;
    entry.kind = descriptor.kind;
    entry.grouped = descriptor.grouped;
    entry.cut_short = name.size() > entry.name.size();
    entry.length = std::uint8_t(name.copy(entry.name.data(), entry.name.size()));
  }

  [[nodiscard]] std::uint64_t count() const { return count_; }

  // The oldest first.
  [[nodiscard]] std::vector<std::string> labels() const {
    std::vector<std::string> labels;
    for (auto i = count_ - std::min<std::uint64_t>(count_, entries_.size()); i < count_; ++i) {
      const Entry& entry = entries_[i % entries_.size()];
      labels.push_back(label_of({.kind = entry.kind, .grouped = entry.grouped}, entry.number,
                                {entry.name.data(), entry.length}));
      if (entry.cut_short) labels.back() += "...";
    }
    return labels;
  }

 private:
  // One cache line.
  struct Entry {
    std::uint64_t number;
    Kind kind;
    bool grouped;
    bool cut_short;
    std::uint8_t length;
    std::array<char, 52> name;
  };

  std::array<Entry, 128> entries_{};
  std::uint64_t count_ = 0;
};

}  // namespace ringfuse

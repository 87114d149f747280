#pragma once

#include <span>
#include <string>
#include <vector>

#include "diagnostics/rank_snapshot.h"

namespace ringfuse {

// "ranks 0, 1 and 3"
std::string spoken(std::span<const int> ranks);

// One operation of one process set, as snapshots name it.
struct Call {
  auto operator<=>(const Call&) const = default;

  [[nodiscard]] std::string kind() const { return label.substr(0, label.find('.')); }
  [[nodiscard]] std::string name() const { return label.substr(label.find('.') + 1); }
  [[nodiscard]] bool has_name() const;
  [[nodiscard]] bool is_message() const { return kind() == "send" || kind() == "recv"; }
  // "allreduce `loss`", or "unnamed barrier 3 in the process set of ranks 0 and 2".
  [[nodiscard]] std::string phrase() const;
  // Null if that rank is no member.
  [[nodiscard]] const RankSnapshot::Set* set_in(const RankSnapshot& snapshot) const;

  std::vector<int> set;
  std::string label;
};

}  // namespace ringfuse

#pragma once

#include <span>
#include <vector>

#include "transport/wire.h"

namespace ringfuse {

// Which ranks share memory. A host's lowest rank is its leader.
class Topology {
 public:
  Topology(int rank, std::span<const int> leader_of_rank);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return everyone_.size(); }
  [[nodiscard]] int host_count() const { return int(hosts_.size()); }
  [[nodiscard]] int host_of(int rank) const { return host_of_rank_[rank]; }
  [[nodiscard]] int smallest_host() const { return smallest_host_; }
  [[nodiscard]] int largest_host() const { return largest_host_; }

  // The hosts, of the first `hosts`, that have a rank at local place `place`.
  [[nodiscard]] int hosts_with_place(int place, int hosts) const;

  [[nodiscard]] const Team& local() const { return local_; }
  // Host by host, so that a ring enters and leaves each host once.
  [[nodiscard]] const Team& everyone() const { return everyone_; }
  [[nodiscard]] const Team& leaders() const { return leaders_; }
  // The rank at this rank's local place on each host, if every host has one.
  [[nodiscard]] const Team& counterparts() const { return counterparts_; }

  [[nodiscard]] Team team_of(std::vector<int> ranks) const;

 private:
  int rank_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> host_of_rank_;
  int smallest_host_;
  int largest_host_ = 0;
  Team local_;
  Team everyone_;
  Team leaders_;
  Team counterparts_;
};

}  // namespace ringfuse

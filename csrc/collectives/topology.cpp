#include "collectives/topology.h"

#include <algorithm>

namespace ringfuse {

Topology::Topology(int rank, std::span<const int> leader_of_rank)
    : rank_(rank), smallest_host_(int(leader_of_rank.size())) {
  for (int member = 0; member < int(leader_of_rank.size()); ++member) {
    const int leader = leader_of_rank[member];
    if (leader == member) hosts_.emplace_back();
    host_of_rank_.push_back(leader == member ? host_count() - 1 : host_of(leader));
    hosts_[host_of(member)].push_back(member);
  }
  local_ = team_of(hosts_[host_of(rank)]);

  std::vector<int> everyone;
  for (const auto& host : hosts_) {
    everyone.insert(everyone.end(), host.begin(), host.end());
    smallest_host_ = std::min(smallest_host_, int(host.size()));
    largest_host_ = std::max(largest_host_, int(host.size()));
  }
  everyone_ = team_of(std::move(everyone));

  const auto one_from_each_host = [&](int place) {
    std::vector<int> ranks;
    for (const auto& host : hosts_) ranks.push_back(host[place]);
    return team_of(std::move(ranks));
  };
  leaders_ = one_from_each_host(0);
  counterparts_ = one_from_each_host(std::min(local_.index, smallest_host_ - 1));
}

int Topology::hosts_with_place(int place, int hosts) const {
  return int(std::count_if(hosts_.begin(), hosts_.begin() + hosts,
                           [&](const auto& host) { return int(host.size()) > place; }));
}

Team Topology::team_of(std::vector<int> ranks) const {
  const auto me = std::find(ranks.begin(), ranks.end(), rank_);
  const int index = me == ranks.end() ? -1 : int(me - ranks.begin());
  return {std::move(ranks), index};
}

}  // namespace ringfuse

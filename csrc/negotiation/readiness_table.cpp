#include "negotiation/readiness_table.h"

#include <algorithm>
#include <cstring>

#include "collectives/collectives.h"
#include "core/hash.h"
#include "core/text.h"
#include "negotiation/mismatch.h"
#include "negotiation/stand_in.h"

namespace ringfuse {
namespace {

struct Announcement {
  std::uint64_t key;
  std::uint64_t signature;
  std::uint32_t is_join;
  std::uint32_t needs_vote;
};

// So ranks with equal digests know whether they all need a vote, and all have the same even splits.
std::uint64_t digest_of(const Operation& operation) {
  const std::uint64_t splits =
      operation.even_split < 0 ? 0 : Hash().add(operation.key).add(operation.even_split).value();
  return operation.signature + (operation.needs_vote ? operation.key : 0) + splits;
}

int first_of(const std::vector<bool>& announced) {
  return int(std::find(announced.begin(), announced.end(), true) - announced.begin());
}

}  // namespace

void ReadinessTable::add(std::vector<OperationPtr>& submitted) {
  for (OperationPtr& operation : submitted) {
    digest_[0] += operation->key;
    digest_[1] += digest_of(*operation);
    fresh_.push_back(std::move(operation));
  }
  submitted.clear();
}

bool ReadinessTable::has_launch_without_vote() const {
  const auto is_one = [](const OperationPtr& operation) {
    return operation && operation->gpu != kHost && !operation->needs_vote;
  };
  return std::ranges::any_of(fresh_, is_one) ||
         std::ranges::any_of(entries_, [&](const auto& each) { return is_one(each.second.mine); });
}

void ReadinessTable::take_all(std::vector<OperationPtr>& ready) {
  for (OperationPtr& operation : fresh_) ready.push_back(std::move(operation));
  fresh_.clear();
  digest_ = {};
  if (!entries_.empty()) {
    for (auto& [key, entry] : entries_) {
      if (entry.mine) ready.push_back(std::move(entry.mine));
    }
    entries_.clear();
    own_entries_ = 0;
  }
  joined_.clear();
}

void ReadinessTable::reconcile(std::vector<OperationPtr>& ready) {
  // Every rank goes through the same keys in the same order, as the collective steps need.
  std::vector<std::uint64_t> keys = exchange_announcements();
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  std::erase_if(keys, [&](std::uint64_t key) { return !is_ready(key); });
  stand_in_where_missing(keys);
  for (const std::uint64_t key : keys) check(entries_.at(key));

  for (const std::uint64_t key : keys) {
    Entry entry = std::move(entries_.extract(key).mapped());
    OperationPtr operation = std::move(entry.mine);
    if (operation->kind == Kind::kJoin) joined_.clear();
    if (!operation->stands_in) {
      digest_[0] -= operation->key;
      digest_[1] -= digest_of(*operation);
      --own_entries_;
    }
    operation->even_split = -1;
    operation->has_all_ranks = entry.ranks == context_.topology.size();
    operation->needs_vote = entry.needs_vote || !operation->has_all_ranks;
    ready.push_back(std::move(operation));
  }
  if (!joined_.empty() && entries_.at(join_key_).mine) entries_.at(join_key_).mine->joined_at = {};
}

ReadinessTable::Entry& ReadinessTable::entry_for(std::uint64_t key, std::uint64_t signature) {
  const auto [found, is_new] = entries_.try_emplace(key, Entry{signature});
  if (is_new) found->second.announced.resize(context_.topology.size());
  return found->second;
}

// Returns the keys that may have become ready.
std::vector<std::uint64_t> ReadinessTable::exchange_announcements() {
  std::vector<Announcement> own;
  for (OperationPtr& operation : fresh_) {
    own.push_back({operation->key, operation->signature, operation->kind == Kind::kJoin ? 1U : 0U,
                   operation->needs_vote ? 1U : 0U});
    Entry& entry = entry_for(operation->key, operation->signature);
    entry.mine = std::move(operation);
  }
  own_entries_ += fresh_.size();
  fresh_.clear();

  std::vector<std::uint64_t> keys;
  const std::size_t joined_before = joined_.size();
  const std::vector<std::string> blocks = exchange(context_, std::as_bytes(std::span(own)));
  for (int rank = 0; rank < int(blocks.size()); ++rank) {
    for (std::size_t at = 0; at < blocks[rank].size(); at += sizeof(Announcement)) {
      Announcement announced{};
      std::memcpy(&announced, blocks[rank].data() + at, sizeof announced);
      Entry& entry = entry_for(announced.key, announced.signature);
      entry.mismatched |= entry.signature != announced.signature;
      entry.needs_vote |= announced.needs_vote != 0;
      entry.announced[rank] = true;
      ++entry.ranks;
      keys.push_back(announced.key);
      if (announced.is_join == 0) continue;
      joined_.push_back(rank);
      join_key_ = announced.key;
    }
  }
  if (joined_.size() > joined_before) {
    for (const auto& [key, entry] : entries_) keys.push_back(key);
  }
  return keys;
}

bool ReadinessTable::is_ready(std::uint64_t key) const {
  const Entry& entry = entries_.at(key);
  const auto excused = std::count_if(joined_.begin(), joined_.end(), [&](int rank) {
    return key != join_key_ && !entry.announced[rank];
  });
  return entry.ranks + excused == context_.topology.size();
}

// The first rank that has an operation describes it to those that lack it.
void ReadinessTable::stand_in_where_missing(std::span<const std::uint64_t> keys) {
  bool any_missing = false;
  std::string descriptions;
  for (const std::uint64_t key : keys) {
    const Entry& entry = entries_.at(key);
    if (entry.ranks == context_.topology.size()) continue;
    any_missing = true;
    if (first_of(entry.announced) == context_.topology.rank()) describe(*entry.mine, descriptions);
  }
  if (!any_missing) return;
  for (const std::string& block : exchange(context_, std::as_bytes(std::span(descriptions)))) {
    for (std::string_view rest = block; !rest.empty();) {
      OperationPtr stand_in = make_stand_in(rest);
      OperationPtr& mine = entries_.at(stand_in->key).mine;
      if (!mine) mine = std::move(stand_in);
    }
  }
}

void ReadinessTable::check(Entry& entry) {
  Operation& operation = *entry.mine;
  if (entry.mismatched) {
    operation.error = std::make_exception_ptr(MismatchError(explain_mismatch(context_, operation)));
  } else if (entry.ranks < context_.topology.size() && !operation.allows_join) {
    std::vector<int> absent;
    for (int rank = 0; rank < context_.topology.size(); ++rank) {
      if (!entry.announced[rank]) absent.push_back(context_.job_ranks[rank]);
    }
    operation.error = std::make_exception_ptr(
        MismatchError(cat(operation.label(), ": ", operation.traits().name,
                          " is not supported with Join, and ", format_ranks(absent), " joined")));
  }
}

}  // namespace ringfuse

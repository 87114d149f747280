#include "engine/ledger.h"

#include <cstring>

#include "collectives/collectives.h"
#include "engine/mismatch.h"

namespace ringfuse {
namespace {

struct Announcement {
  std::uint64_t key;
  std::uint64_t signature;
};

}  // namespace

void Ledger::add(std::vector<OperationPtr>& submitted) {
  for (OperationPtr& operation : submitted) {
    digest_[0] += operation->key;
    digest_[1] += operation->signature;
    fresh_.push_back(std::move(operation));
  }
  submitted.clear();
}

void Ledger::take_all(std::vector<OperationPtr>& ready) {
  for (OperationPtr& operation : fresh_) ready.push_back(std::move(operation));
  fresh_.clear();
  digest_ = {};
  if (entries_.empty()) return;
  for (auto& [key, entry] : entries_) {
    if (entry.mine) ready.push_back(std::move(entry.mine));
  }
  entries_.clear();
  own_entries_ = 0;
}

void Ledger::reconcile(Context& context, std::vector<OperationPtr>& ready) {
  std::vector<Announcement> own;
  for (OperationPtr& operation : fresh_) {
    own.push_back({operation->key, operation->signature});
    Entry& entry = entries_.try_emplace(operation->key, Entry{operation->signature}).first->second;
    entry.mine = std::move(operation);
  }
  own_entries_ += fresh_.size();
  fresh_.clear();

  // Every rank reads the same announcements in the same order, so `mismatched` is the same too.
  std::vector<Operation*> mismatched;
  for (const std::string& block : exchange(context, std::as_bytes(std::span(own)))) {
    for (std::size_t at = 0; at < block.size(); at += sizeof(Announcement)) {
      Announcement announced{};
      std::memcpy(&announced, block.data() + at, sizeof announced);
      const auto found = entries_.try_emplace(announced.key, Entry{announced.signature}).first;
      Entry& entry = found->second;
      entry.mismatched |= entry.signature != announced.signature;
      if (++entry.ranks < context.topology.size()) continue;
      if (entry.mismatched) mismatched.push_back(entry.mine.get());
      digest_[0] -= entry.mine->key;
      digest_[1] -= entry.mine->signature;
      ready.push_back(std::move(entry.mine));
      entries_.erase(found);
      --own_entries_;
    }
  }
  for (Operation* operation : mismatched) {
    operation->error =
        std::make_exception_ptr(MismatchError(explain_mismatch(context, *operation)));
  }
}

}  // namespace ringfuse

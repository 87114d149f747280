#include "diagnostics/last_words.h"

#include <algorithm>

#include "core/bytes.h"

namespace ringfuse {
namespace {

// Every job ends in a farewell, which should leave its socket at once, before the process exits.
constexpr std::size_t kMostLabelsInFarewell = 64;

std::string mail_of(const Account& account) {
  std::string mail;
  append_record(mail, account.rank);
  return mail + account.to_json();
}

}  // namespace

LastWords::LastWords(ControlPlane& control) : control_(control) {
  control_.receive_mail(Mailbox::kLastWords, [this](std::string_view mail) {
    const auto sender = take_record<int>(mail);
    const std::lock_guard lock(mutex_);
    heard_.try_emplace(sender, mail);
    changed_.notify_all();
  });
}

void LastWords::stop() {
  std::call_once(said_, [] {});
  control_.receive_mail(Mailbox::kLastWords, nullptr);
}

std::string LastWords::farewell(Account own) {
  own.left = true;
  for (Account::Set& set : own.sets) {
    const auto kept = std::min(set.recent.size(), kMostLabelsInFarewell / own.sets.size());
    set.recent.erase(set.recent.begin(), set.recent.end() - std::ptrdiff_t(kept));
  }
  return mail_of(own);
}

void LastWords::say(const Account& own) {
  std::call_once(said_, [&] { control_.mail_all(Mailbox::kLastWords, mail_of(own)); });
}

std::vector<Account> LastWords::hear(TimePoint deadline) {
  const std::size_t in_reach = control_.most_in_reach();
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return heard_.size() >= in_reach; });
  const std::map<int, std::string> heard = heard_;
  lock.unlock();  // The control thread must not wait for the parsing.
  std::vector<Account> accounts;
  accounts.reserve(heard.size());
  for (const auto& [rank, json] : heard) accounts.push_back(Account::from_json(json));
  return accounts;
}

}  // namespace ringfuse

#include "diagnostics/account.h"

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "core/text.h"

namespace ringfuse {
namespace {

constexpr int kFormatVersion = 1;
constexpr int kMostRanks = 1 << 20;

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Account::Wait, operation, seconds, transferring)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Account::Set, ranks, joined, waits, submitted, recent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Account::Outlook::Condition, place, branch)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Account::Outlook, read, conditions, upcoming, knows_passes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Account, job, rank, size, host, pid, ending, left, sets,
                                   neighbours, stopped_neighbours, place, stack, interpreter_busy,
                                   outlook)

std::string Account::to_json() const {
  nlohmann::json json = *this;
  json["version"] = kFormatVersion;
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Account Account::from_json(std::string_view text) {
  try {
    const auto json = nlohmann::json::parse(text);
    if (json.at("version") != kFormatVersion) {
      throw std::invalid_argument(
          cat("its format is ", json.at("version"), ", which needs a later Ringfuse"));
    }
    auto account = json.get<Account>();
    if (account.rank < 0 || account.rank >= account.size || account.size > kMostRanks) {
      throw std::invalid_argument(
          cat("it is of rank ", account.rank, " in a job of ", account.size));
    }
    return account;
  } catch (const nlohmann::json::exception& error) {
    throw std::invalid_argument(error.what());
  }
}

}  // namespace ringfuse

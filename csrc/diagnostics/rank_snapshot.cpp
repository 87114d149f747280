#include "diagnostics/rank_snapshot.h"

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "core/text.h"

namespace ringfuse {
namespace {

constexpr int kFormatVersion = 1;
constexpr int kMostRanks = 1 << 20;

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(RankSnapshot::Wait, operation, seconds,
                                                transferring, peers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankSnapshot::Set, ranks, joined, waits, submitted, recent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankSnapshot, job, rank, size, host, pid, ending, left, sets,
                                   neighbours, stopped_neighbours, place, stack, interpreter_busy)

std::string RankSnapshot::to_json() const {
  nlohmann::json json = *this;
  json["version"] = kFormatVersion;
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

RankSnapshot RankSnapshot::from_json(std::string_view text) {
  try {
    const auto json = nlohmann::json::parse(text);
    if (json.at("version") != kFormatVersion) {
      throw std::invalid_argument(
          cat("its format is ", json.at("version"), ", which needs a later Ringfuse"));
    }
    auto snapshot = json.get<RankSnapshot>();
    if (snapshot.rank < 0 || snapshot.rank >= snapshot.size || snapshot.size > kMostRanks) {
      throw std::invalid_argument(
          cat("it is of rank ", snapshot.rank, " in a job of ", snapshot.size));
    }
    return snapshot;
  } catch (const nlohmann::json::exception& error) {
    throw std::invalid_argument(error.what());
  }
}

}  // namespace ringfuse

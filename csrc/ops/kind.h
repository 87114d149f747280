#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ringfuse {

// A new collective needs a row of traits below. The compiler then names each switch that lacks it.
enum class Kind : std::uint8_t {
  kAllreduce,
  kReducescatter,
  kAllgather,
  kAlltoall,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kSend,
  kRecv,
  kBarrier,
  kJoin,  // The last, for the check below.
};

struct KindTraits {
  std::string_view name;
  std::string_view activity;  // Horovod's name for its transfer in a timeline.
  bool reduces = false;
  bool scatters = false;  // Each rank gets another part of the input.
  // The output has rows from each rank. Inputs may differ in their number, so the engine makes it.
  bool gathers = false;
  bool has_splits = false;  // The caller says how many rows go to each rank, so it never fuses.
  bool is_message = false;  // It is between two ranks, and takes no part in the rounds.
};

// By `Kind`.
inline constexpr std::array kKindTraits{
    KindTraits{.name = "allreduce", .activity = "ALLREDUCE", .reduces = true},
    KindTraits{
        .name = "reducescatter", .activity = "REDUCESCATTER", .reduces = true, .scatters = true},
    KindTraits{.name = "allgather", .activity = "ALLGATHER", .gathers = true},
    KindTraits{.name = "alltoall",
               .activity = "ALLTOALL",
               .scatters = true,
               .gathers = true,
               .has_splits = true},
    KindTraits{.name = "broadcast", .activity = "BCAST"},
    KindTraits{.name = "reduce", .activity = "REDUCE", .reduces = true},
    KindTraits{.name = "gather",
               .activity = "GATHER",
               .scatters = true,
               .gathers = true,
               .has_splits = true},
    KindTraits{.name = "scatter",
               .activity = "SCATTER",
               .scatters = true,
               .gathers = true,
               .has_splits = true},
    KindTraits{.name = "send", .activity = "SEND", .is_message = true},
    KindTraits{.name = "recv", .activity = "RECV", .is_message = true},
    KindTraits{.name = "barrier", .activity = "BARRIER"},
    KindTraits{.name = "join", .activity = "JOIN"},
};
inline constexpr std::size_t kKindCount = kKindTraits.size();
static_assert(kKindCount == std::size_t(Kind::kJoin) + 1);

constexpr const KindTraits& traits_of(Kind kind) { return kKindTraits[std::size_t(kind)]; }

}  // namespace ringfuse

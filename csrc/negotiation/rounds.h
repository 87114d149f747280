#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <exception>

#include "collectives/context.h"
#include "negotiation/host_sums.h"
#include "transport/wire.h"

namespace ringfuse {

// Stands for a set of operations, whatever their order.
using Digest = std::array<std::uint64_t, 2>;

// Two votes that travel with a digest. Each passes if every rank casts it.
using Ballot = std::bitset<2>;

// Ranks agree in numbered rounds, in which each publishes one digest and all learn whether the
// digests were equal. Nothing here blocks, so one thread may publish and another conclude.
class Rounds {
 public:
  explicit Rounds(Context& context);

  // The last round in which this rank published.
  [[nodiscard]] std::uint64_t number() const { return number_; }
  // Whether that round has yet to conclude here.
  [[nodiscard]] bool open() const { return open_; }

  // Where to put the bytes that travel with the next digest.
  [[nodiscard]] std::byte* next_payload(std::size_t bytes) const {
    return header(host_.index(), number_ + 1).payload(bytes);
  }
  // After a round with equal digests. `own` is this rank's payload, since a peer may have handed
  // its copy back already.
  void reduce_payloads(const std::byte* own, std::byte* result);

  void publish(const Digest& digest, const Payload& payload = {}, Ballot ballot = {});
  bool try_conclude();
  // Leaves the round open unless all digests come at once, and are equal. It never sleeps or
  // throws.
  bool try_conclude_unanimously();
  [[nodiscard]] bool unanimous() const { return (tally_.bits & kUnanimous) != 0; }
  [[nodiscard]] Ballot passed() const { return tally_.bits; }

  // Whether another rank has published in the next round. Between hosts, the news passes from
  // each leader to the next as that one publishes too.
  bool next_has_begun();

  // Wakes the progress threads of the local ranks that the open round waits for.
  void summon_late_peers();

  // Whose step `try_conclude` needs next, and whether this rank listens to other hosts.
  [[nodiscard]] int awaited_peer() const;
  [[nodiscard]] std::uint64_t hops() const { return hops_; }  // Between hosts, so far.
  [[nodiscard]] bool polls_network() const { return spans_hosts_ && host_.index() == 0; }

  // Gives up the open round's messages.
  void abandon() noexcept {
    wire_.cancel();
    open_ = false;
  }

 private:
  static constexpr std::uint64_t kUnanimous = 1U << Ballot().size();
  static constexpr std::uint64_t kTallies = 2 * kUnanimous;

  struct Tally {
    void count(const Tally& other) {
      bits &= other.digest == digest ? other.bits : other.bits & ~kUnanimous;
    }

    Digest digest;
    std::uint64_t bits;  // The votes that all have cast so far, and `kUnanimous`.
  };

  [[nodiscard]] RoundHeader& header(int peer, std::uint64_t round) const {
    return host_.block(peer).headers[round % 2];
  }
  Sources local_payloads();
  bool tally_host();
  ChunkTask tally_hosts();

  Context& context_;
  HostGroup& host_;
  bool spans_hosts_;
  std::uint64_t number_ = 0;
  bool open_ = false;
  int peers_tallied_ = 0;
  Tally tally_{};
  Payload payload_;
  std::uint64_t hops_ = 0;
  std::exception_ptr error_;  // For the next `try_conclude`.
  HostSums sums_;
  ChunkTask flight_;
  Wire wire_;
};

}  // namespace ringfuse

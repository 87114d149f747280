#pragma once

#include <span>
#include <vector>

#include "collectives/context.h"
#include "kernels/reduce.h"

namespace ringfuse {

// A small allreduce that travels with a round's digest.
struct Payload {
  Reduction reduction;
  std::size_t count = 0;

  [[nodiscard]] std::size_t bytes() const { return count * size_of(reduction.dtype); }
};

// Takes a payload between hosts. Each leader collects every host's sum as the digests spread, and
// adds them up itself. Whether a payload travels this way depends on timing, so the bits are those
// that the allreduce would give by its own route.
class HostSums {
 public:
  // The room before the sums in a message, for the digest.
  static constexpr std::size_t kHeadBytes = 32;

  // Whether these bytes cost less this way than in an exchange of their own.
  static bool suits(const Context& context, std::size_t bytes);
  static bool suits(const Context& context, const Reduction& reduction);

  explicit HostSums(Context& context) : context_(context) {}

  // Starts with this host's sum, of its ranks' payloads.
  void begin(const Payload& payload, Sources local);
  // For the leader `distance` hosts on, and from the one as far back. With no sums if not `whole`.
  std::span<std::byte> outgoing(int distance, bool whole);
  std::span<std::byte> incoming() { return {incoming_.reserve(kMessageBytes), kMessageBytes}; }
  void take_incoming(int distance);
  void finish(std::byte* result);

 private:
  // Of the host that lies so many places before this one.
  std::byte* sum_of(int distance);
  [[nodiscard]] std::size_t bytes_at(int distance) const;

  Context& context_;
  Payload payload_;
  Scratch collected_;
  Scratch incoming_;
  std::vector<std::byte*> by_host_;
};

}  // namespace ringfuse

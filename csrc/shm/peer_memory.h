#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace ringfuse {

// Reads the private memory of the host's other ranks, where the kernel allows it. Containers and
// Yama often do not, so whoever uses it needs another way too.
class PeerMemory {
 public:
  // How to find a process, and to know it: in another namespace its id means some other one.
  struct Identity {
    pid_t process;
    const std::byte* token_address;
    std::uint64_t token;
  };

  PeerMemory();
  PeerMemory(const PeerMemory&) = delete;
  PeerMemory& operator=(const PeerMemory&) = delete;

  [[nodiscard]] const Identity& identity() const { return identity_; }

  // What the ranks have found together.
  enum class Access { kUntried, kAllowed, kDenied } access = Access::kUntried;

 private:
  Identity identity_;
};

[[nodiscard]] bool is_reachable(const PeerMemory::Identity& peer);
[[nodiscard]] bool read_from(const PeerMemory::Identity& peer, const std::byte* from,
                             std::span<std::byte> to);

}  // namespace ringfuse

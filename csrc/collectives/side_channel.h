#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/bytes.h"
#include "shm/waiter.h"
#include "transport/wire.h"

namespace ringfuse {

// Blocking messages on a tag of their own, for work outside the engine's rounds: setting up, and
// collecting the timeline. They go on working after a rank has left the rounds.
class SideChannel {
 public:
  // An exchange that takes longer than `patience` is an error.
  SideChannel(Transport& transport, int tag, const Health& health, Interrupter* interrupter,
              std::optional<Duration> patience = {});
  SideChannel(const SideChannel&) = delete;
  SideChannel& operator=(const SideChannel&) = delete;
  ~SideChannel();

  [[nodiscard]] int rank() const { return team_.index; }
  [[nodiscard]] int size() const { return team_.size(); }

  void send(int peer, std::span<const std::byte> message);
  void receive(int peer, std::span<std::byte> message);

  template <class Record>
  std::vector<Record> allgather(const Record& mine) {
    std::vector<Record> all(size());
    allgather(bytes_of(mine), std::as_writable_bytes(std::span(all)));
    return all;
  }

 private:
  void allgather(std::span<const std::byte> mine, std::span<std::byte> all);
  void settle();
  void await(const std::function<bool()>& done);

  Transport& transport_;
  std::optional<Duration> patience_;
  Team team_;
  // The transport sees only this, so that it can outlive a request that cannot be cancelled.
  std::unique_ptr<std::vector<std::byte>> buffer_ = std::make_unique<std::vector<std::byte>>();
  Wire wire_;
  Waiter waiter_;
};

}  // namespace ringfuse

#pragma once

#include <atomic>

#include "ringfuse/communicator.h"

namespace ringfuse::test {

struct Interrupted {};

// Stands in for Ctrl-C.
struct Keyboard final : Interrupter {
  void handle_signals() override {
    if (pressed.exchange(false)) throw Interrupted();
  }
  bool interrupt_pending() override { return pressed; }

  std::atomic<bool> pressed{false};
};

}  // namespace ringfuse::test

#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "control/control_plane.h"

namespace ringfuse {

// Lets a rank ask every rank how it stands. The control threads answer, so a rank does so whatever
// its program is doing.
class TreeQuery {
 public:
  // By rank. Empty for a rank whose answer did not come in time.
  using Answers = std::vector<std::optional<std::string>>;

  // The functions run on the control thread, and must be quick. `on_alert` runs on rank 0 only.
  TreeQuery(ControlPlane& control, Mailbox box, int rank, int size,
            std::function<std::string()> answer, std::function<void()> on_alert);
  TreeQuery(const TreeQuery&) = delete;
  TreeQuery& operator=(const TreeQuery&) = delete;
  ~TreeQuery() { control_.receive_mail(box_, nullptr); }

  // Tells rank 0 that there is a reason to ask.
  void alert();

  // For one thread at a time.
  Answers ask(TimePoint deadline);
  // Makes that call, and all later ones, return at once.
  void cancel();

 private:
  void read(std::string_view mail);

  ControlPlane& control_;
  Mailbox box_;
  int rank_;
  int size_;
  std::function<std::string()> answer_;
  std::function<void()> on_alert_;

  std::mutex mutex_;
  std::condition_variable answered_;
  std::uint64_t question_ = 0;
  Answers answers_;
  std::size_t awaited_ = 0;
  bool cancelled_ = false;
};

}  // namespace ringfuse

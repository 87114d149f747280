#include "control/control_plane.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cstring>
#include <vector>

#include "control/socket.h"
#include "core/bytes.h"
#include "core/text.h"
#include "core/thread.h"
#include "ringfuse/errors.h"

namespace ringfuse {

struct ControlPlane::News {
  enum class Kind : std::uint64_t { kLeave, kFailure, kGoodbye };

  static News of(Kind kind, std::uint64_t last_round, const std::string& reason) {
    News news{kind, last_round, {}};
    reason.copy(news.reason.data(), news.reason.size());
    return news;
  }

  Kind kind;
  std::uint64_t last_round;
  std::array<char, 496> reason;
};

ControlPlane::ControlPlane(int rank, std::span<const int> job_ranks, Links links, Health& health,
                           std::function<void()> on_news)
    : rank_(rank),
      job_ranks_(job_ranks),
      health_(health),
      on_news_(std::move(on_news)),
      links_(std::move(links)) {
  if (links_.empty()) return;
  stop_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_) throw Error(with_errno("cannot create an eventfd"));
  thread_ = start_thread("ringfuse-ctl", [this] { listen(); });
}

void ControlPlane::announce_leave(std::uint64_t last_round) {
  spread(News::of(
             News::Kind::kLeave, last_round,
             cat("rank ", job_ranks_[rank_], " called shutdown or reached the end of its program")),
         rank_);
}

void ControlPlane::announce_failure(const std::string& cause) {
  relay_failure(cat("rank ", job_ranks_[rank_], " failed: ", cause));
}

void ControlPlane::relay_failure(const std::string& reason) {
  spread(News::of(News::Kind::kFailure, 0, reason), rank_);
}

void ControlPlane::close() {
  const std::lock_guard closing(closing_mutex_);
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
  const std::lock_guard lock(mutex_);
  for (const auto& [rank, socket] : links_) {
    send_all(socket, bytes_of(News::of(News::Kind::kGoodbye, 0, "")));
  }
  links_.clear();
}

void ControlPlane::listen() {
  std::vector<pollfd> watched;
  for (const auto& [rank, socket] : links_) watched.push_back({socket.get(), POLLIN, 0});
  watched.push_back({stop_.get(), POLLIN, 0});
  while (watched.back().revents == 0) {
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    auto watch = watched.begin();
    for (const auto& [rank, socket] : links_) {
      pollfd& entry = *watch++;
      if (entry.revents == 0) continue;
      News news{};
      const TimePoint deadline = Clock::now() + std::chrono::minutes(1);
      if (!receive_all(socket, writable_bytes_of(news), deadline)) {
        entry.fd = -1;
        spread(News::of(News::Kind::kFailure, 0,
                        cat("rank ", job_ranks_[rank], " died, or rank ", job_ranks_[rank_],
                            " lost the connection to it")),
               rank);
      } else if (news.kind == News::Kind::kGoodbye) {
        entry.fd = -1;
      } else {
        spread(news, rank);
      }
    }
  }
}

void ControlPlane::spread(const News& news, int source) {
  const std::string reason(news.reason.data(), strnlen(news.reason.data(), news.reason.size()));
  {
    // Held from the start, so that whoever acts on the news cannot close a link before it is sent.
    const std::lock_guard lock(mutex_);
    const bool is_new = news.kind == News::Kind::kLeave
                            ? health_.note_leave(news.last_round, reason)
                            : health_.note_failure(reason);
    if (!is_new) return;
    for (const auto& [rank, socket] : links_) {
      if (rank != source) send_all(socket, bytes_of(news));
    }
  }
  on_news_();
}

}  // namespace ringfuse

#include "control/control_plane.h"

#include <sys/eventfd.h>

#include <vector>

#include "control/socket.h"
#include "core/bytes.h"
#include "core/text.h"
#include "core/thread.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

enum class Topic : std::uint64_t { kLeave, kFailure, kGoodbye, kMailUp, kMailDown };

constexpr std::size_t kMostUnsentMail = std::size_t{64} << 20;
constexpr std::chrono::seconds kGoodbyeLimit{2};

}  // namespace

// What comes before a message's text.
struct ControlPlane::Header {
  Topic topic;
  std::uint64_t last_round = 0;
};

ControlPlane::ControlPlane(int rank, std::span<const int> job_ranks, Links links, Health& health,
                           std::function<void()> on_news)
    : rank_(rank), job_ranks_(job_ranks), health_(health), on_news_(std::move(on_news)) {
  for (auto& link : links) links_.emplace(link.first, std::move(link.second));
  if (links_.empty()) return;
  alarm_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (!alarm_) throw Error(with_errno("cannot create an eventfd"));
  thread_ = start_thread("ringfuse-ctl", [this] { listen(); });
}

void ControlPlane::announce_leave(std::uint64_t last_round) {
  spread({Topic::kLeave, last_round},
         cat("rank ", job_ranks_[rank_], " called shutdown or reached the end of its program"),
         rank_);
}

void ControlPlane::announce_failure(const std::string& cause) {
  relay_failure(cat("rank ", job_ranks_[rank_], " failed: ", cause));
}

void ControlPlane::relay_failure(const std::string& reason) {
  spread({Topic::kFailure}, reason, rank_);
}

void ControlPlane::mail_root(std::string_view mail) {
  const std::lock_guard lock(mutex_);
  for (auto& [rank, link] : links_) {
    if (rank < rank_ && link.unsent_bytes() < kMostUnsentMail) send(link, {Topic::kMailUp}, mail);
  }
}

void ControlPlane::mail_descendants(std::string_view mail) {
  const std::lock_guard lock(mutex_);
  for (auto& [rank, link] : links_) {
    if (rank > rank_ && link.unsent_bytes() < kMostUnsentMail) send(link, {Topic::kMailDown}, mail);
  }
}

void ControlPlane::receive_mail(std::function<void(std::string_view)> reader) {
  const std::lock_guard lock(reader_mutex_);
  reader_ = std::move(reader);
}

void ControlPlane::close() {
  const std::lock_guard closing(closing_mutex_);
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  closing_ = true;
  lock.unlock();
  eventfd_write(alarm_.get(), 1);
  thread_.join();
  lock.lock();
  for (auto& [rank, link] : links_) send(link, {Topic::kGoodbye}, "");
  const TimePoint deadline = Clock::now() + kGoodbyeLimit;
  for (auto& [rank, link] : links_) link.drain(deadline);
  links_.clear();
}

void ControlPlane::listen() {
  std::vector<pollfd> watched;
  for (const auto& [rank, link] : links_) watched.push_back({link.descriptor(), POLLIN, 0});
  watched.push_back({alarm_.get(), POLLIN, 0});
  while (true) {
    if (!wait_for_sockets(watched, kNever)) continue;
    eventfd_t rings = 0;
    if (watched.back().revents != 0) eventfd_read(alarm_.get(), &rings);
    auto watch = watched.begin();
    for (auto& [rank, link] : links_) {
      pollfd& entry = *watch++;
      if (entry.revents != 0 && !hear(rank, link)) entry.fd = -1;
    }
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    watch = watched.begin();
    for (auto& [rank, link] : links_) {
      link.flush();
      (watch++)->events = link.unsent_bytes() > 0 ? POLLIN | POLLOUT : POLLIN;
    }
  }
}

// Returns false once the link has ended.
bool ControlPlane::hear(int source, Link& link) {
  std::vector<std::string> messages;
  if (!link.receive(messages)) {
    spread({Topic::kFailure},
           cat("rank ", job_ranks_[source], " died, or rank ", job_ranks_[rank_],
               " lost the connection to it"),
           source);
    return false;
  }
  for (std::string_view text : messages) {
    const auto header = take_record<Header>(text);
    if (header.topic == Topic::kGoodbye) return false;
    if (header.topic == Topic::kMailUp) {
      rank_ == 0 ? deliver(text) : mail_root(text);
    } else if (header.topic == Topic::kMailDown) {
      mail_descendants(text);
      deliver(text);
    } else {
      spread(header, std::string(text), source);
    }
  }
  return true;
}

void ControlPlane::spread(Header news, const std::string& reason, int source) {
  {
    // Held from the start, so that whoever acts on the news cannot close a link before it is sent.
    const std::lock_guard lock(mutex_);
    const bool is_new = news.topic == Topic::kLeave ? health_.note_leave(news.last_round, reason)
                                                    : health_.note_failure(reason);
    if (!is_new) return;
    for (auto& [rank, link] : links_) {
      if (rank != source) send(link, news, reason);
    }
  }
  on_news_();
}

void ControlPlane::deliver(std::string_view mail) {
  const std::lock_guard lock(reader_mutex_);
  if (reader_) reader_(mail);
}

// With the mutex held.
void ControlPlane::send(Link& link, Header header, std::string_view text) {
  std::string message;
  append_record(message, header);
  link.send(message.append(text));
  if (link.unsent_bytes() > 0) eventfd_write(alarm_.get(), 1);
}

}  // namespace ringfuse

#include "control/control_plane.h"

#include <sys/eventfd.h>

#include <vector>

#include "core/bytes.h"
#include "core/text.h"
#include "core/thread.h"
#include "net/local_socket.h"
#include "net/socket.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

enum class Topic : std::uint64_t {
  kLeave,
  kGiveUp,
  kFailure,
  kDeath,
  kSilence,
  kGoodbye,
  kHeartbeat,
  kMailToAll,
  kMailToOne,
  kDozing,
  kWakeUp
};

constexpr int kBeatsPerTimeout = 8;
constexpr std::size_t kMostUnsentMail = std::size_t{64} << 20;
constexpr std::chrono::seconds kGoodbyeLimit{2};

}  // namespace

// What comes before a message's text.
struct ControlPlane::Header {
  Topic topic;
  std::uint64_t last_round = 0;
  Mailbox box{};
  int rank = 0;  // The one that leaves or mails all, or the addressee of mail to one.
};

ControlPlane::ControlPlane(int rank, std::span<const int> job_ranks, Links links, Health& health,
                           std::function<void()> on_news, Duration heartbeat_timeout)
    : rank_(rank),
      job_ranks_(job_ranks),
      health_(health),
      on_news_(std::move(on_news)),
      heartbeat_timeout_(heartbeat_timeout) {
  for (auto& link : links) links_.emplace(link.first, std::move(link.second));
  if (links_.empty()) return;
  alarm_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (!alarm_) throw Error(with_errno("cannot create an eventfd"));
  thread_ = start_thread("ringfuse-ctl", [this] { listen(); });
}

void ControlPlane::announce_leave(std::uint64_t last_round, const std::string& snapshot) {
  spread({.topic = Topic::kLeave, .last_round = last_round, .rank = rank_}, snapshot, rank_);
}

void ControlPlane::announce_giving_up(std::uint64_t last_round, const std::string& reason) {
  spread({.topic = Topic::kGiveUp, .last_round = last_round, .rank = rank_}, reason, rank_);
}

void ControlPlane::announce_failure(const std::string& cause) {
  relay_failure(cat("rank ", job_ranks_[rank_], " failed: ", cause));
}

void ControlPlane::relay_failure(const std::string& reason) {
  spread({Topic::kFailure}, reason, rank_);
}

// On the control thread.
void ControlPlane::announce_loss(int lost, Origin origin, const std::string& how) {
  alone_ = links_.size() == 1;
  spread({origin == Origin::kSilentPeer ? Topic::kSilence : Topic::kDeath},
         cat("rank ", job_ranks_[lost], ' ', how), rank_);
}

Origin ControlPlane::origin() const {
  const std::lock_guard lock(mutex_);
  return origin_;
}

std::size_t ControlPlane::most_in_reach() const {
  return alone_ ? 0 : job_ranks_.size() - (heard_of_loss_ ? 2 : 1);
}

void ControlPlane::mail_all(Mailbox box, std::string_view mail) {
  forward({.topic = Topic::kMailToAll, .box = box, .rank = rank_}, mail, rank_);
}

void ControlPlane::mail_to(int addressee, Mailbox box, std::string_view mail) {
  forward({.topic = Topic::kMailToOne, .box = box, .rank = addressee}, mail, rank_);
}

void ControlPlane::forward(Header header, std::string_view mail, int source) {
  const std::lock_guard lock(mutex_);
  const bool to_all = header.topic == Topic::kMailToAll;
  if (to_all) routes_[header.rank] = source;
  for (auto& [rank, link] : links_) {
    const bool leads_there = to_all             ? rank != source
                             : header.rank == 0 ? rank < rank_
                                                : rank == routes_[header.rank];
    if (leads_there && link.unsent_bytes() < kMostUnsentMail) send(link, header, mail);
  }
}

void ControlPlane::receive_mail(Mailbox box, std::function<void(std::string_view)> reader) {
  const std::lock_guard lock(reader_mutex_);
  readers_.at(std::size_t(box)) = std::move(reader);
}

std::map<int, bool> ControlPlane::neighbours() {
  const std::lock_guard lock(mutex_);
  std::map<int, bool> stopped;
  for (const auto& [rank, link] : links_) {
    stopped[job_ranks_[rank]] = peer_is_stopped(link.descriptor());
  }
  return stopped;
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
  std::map<int, int> missed_beats;  // For each link that has not ended.
  for (const auto& [rank, link] : links_) {
    watched.push_back({link.descriptor(), POLLIN, 0});
    missed_beats[rank] = 0;
  }
  watched.push_back({alarm_.get(), POLLIN, 0});
  const Duration interval = heartbeat_timeout_ / kBeatsPerTimeout;
  TimePoint next_beat = interval > Duration() ? Clock::now() + interval : kNever;
  while (true) {
    if (Clock::now() >= next_beat) {
      beat(missed_beats);
      next_beat = Clock::now() + interval;
    }
    if (!wait_for_sockets(watched, next_beat)) continue;
    eventfd_t rings = 0;
    if (watched.back().revents != 0) eventfd_read(alarm_.get(), &rings);
    auto watch = watched.begin();
    for (auto& [rank, link] : links_) {
      pollfd& entry = *watch++;
      if ((entry.revents & ~POLLOUT) == 0) continue;
      missed_beats[rank] = 0;
      if (hear(rank, link)) continue;
      entry.fd = -1;
      missed_beats.erase(rank);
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

// Silence is counted in this thread's own beats, not by the clock, so that a job that is suspended
// as a whole wakes up in good health.
void ControlPlane::beat(std::map<int, int>& missed_beats) {
  for (auto& [rank, missed] : missed_beats) {
    Link& link = links_.at(rank);
    if (missed < kBeatsPerTimeout && ++missed == kBeatsPerTimeout) {
      const std::string why = peer_is_stopped(link.descriptor())
                                  ? "its process is stopped"
                                  : cat("it is frozen, or cut off from rank ", job_ranks_[rank_]);
      announce_loss(rank, Origin::kSilentPeer,
                    cat("sent no heartbeat for ", whole_seconds(heartbeat_timeout_), " s: ", why));
    }
    const std::lock_guard lock(mutex_);
    if (link.unsent_bytes() == 0) send(link, {Topic::kHeartbeat}, "");
  }
}

// Returns false once the link has ended.
bool ControlPlane::hear(int source, Link& link) {
  std::vector<std::string> messages;
  if (!link.receive(messages)) {
    announce_loss(source, Origin::kPeer,
                  cat("died, or rank ", job_ranks_[rank_], " lost the connection to it"));
    return false;
  }
  for (std::string_view text : messages) {
    const auto header = take_record<Header>(text);
    if (header.topic == Topic::kGoodbye) return false;
    if (header.topic == Topic::kMailToOne) {
      header.rank == rank_ ? deliver(header.box, text) : forward(header, text, source);
    } else if (header.topic == Topic::kMailToAll) {
      forward(header, text, source);
      deliver(header.box, text);
    } else if (header.topic == Topic::kDozing || header.topic == Topic::kWakeUp) {
      spread_dozing(header.topic == Topic::kDozing, source);
    } else if (header.topic != Topic::kHeartbeat) {
      spread(header, std::string(text), source);
    }
  }
  return true;
}

// `text` is the reason of a failure, or the snapshot of a rank that leaves.
void ControlPlane::spread(Header news, const std::string& text, int source) {
  const bool is_loss = news.topic == Topic::kDeath || news.topic == Topic::kSilence;
  if (is_loss) heard_of_loss_ = true;
  const bool is_leave = news.topic == Topic::kLeave;
  const std::string reason = is_leave ? cat("rank ", job_ranks_[news.rank],
                                            " called shutdown or reached the end of its program")
                                      : text;
  {
    // Held from the start, so that whoever acts on the news cannot close a link before it is sent.
    const std::lock_guard lock(mutex_);
    const bool is_new = is_leave || news.topic == Topic::kGiveUp
                            ? health_.note_leave(news.rank, news.last_round, reason)
                            : health_.note_failure(reason);
    if (!is_new) return;
    origin_ = news.topic == Topic::kSilence ? Origin::kSilentPeer
              : is_loss || source != rank_  ? Origin::kPeer
                                            : Origin::kThisRank;
    for (auto& [rank, link] : links_) {
      if (rank != source) send(link, news, text);
    }
  }
  if (is_leave && source != rank_ && !text.empty()) deliver(Mailbox::kFailureSnapshots, text);
  on_news_();
}

void ControlPlane::spread_dozing(bool dozes, int source) {
  {
    const std::lock_guard lock(mutex_);
    if (anyone_dozes_.exchange(dozes) == dozes) return;
    for (auto& [rank, link] : links_) {
      if (rank != source) send(link, {dozes ? Topic::kDozing : Topic::kWakeUp}, "");
    }
  }
  // The rank that comes is awake, and may hold a lock for which another reader waits.
  if (!dozes && source != rank_) deliver(Mailbox::kWakeUps, "");
}

void ControlPlane::deliver(Mailbox box, std::string_view mail) {
  const std::lock_guard lock(reader_mutex_);
  if (const auto& reader = readers_.at(std::size_t(box))) reader(mail);
}

// With the mutex held.
void ControlPlane::send(Link& link, Header header, std::string_view text) {
  std::string message;
  append_record(message, header);
  link.send(message.append(text));
  if (link.unsent_bytes() > 0) eventfd_write(alarm_.get(), 1);
}

}  // namespace ringfuse

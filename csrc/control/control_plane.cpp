#include "control/control_plane.h"

#include <algorithm>
#include <vector>

#include "core/bytes.h"
#include "core/text.h"
#include "net/local_socket.h"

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

ControlPlane::ControlPlane(ControlThread& thread, int rank, std::span<const int> job_ranks,
                           Links links, Health& health, std::function<void()> on_news)
    : thread_(thread),
      rank_(rank),
      job_ranks_(job_ranks),
      health_(health),
      on_news_(std::move(on_news)) {
  std::vector<int> sockets;
  for (auto& link : links) {
    sockets.push_back(link.second.get());
    missed_beats_[link.first] = 0;
    links_.emplace(link.first, std::move(link.second));
  }
  if (!links_.empty()) thread_.add(*this, sockets);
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
  readers_[box] = std::move(reader);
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
  std::unique_lock lock(mutex_);
  if (links_.empty()) return;
  closing_ = true;
  lock.unlock();
  thread_.remove(*this);
  lock.lock();
  for (auto& [rank, link] : links_) send(link, {Topic::kGoodbye}, "");
  const TimePoint deadline = Clock::now() + kGoodbyeLimit;
  for (auto& [rank, link] : links_) link.drain(deadline);
  links_.clear();
}

bool ControlPlane::serve(int socket, bool readable) {
  auto& [rank, link] = *std::ranges::find(
      links_, socket, [](const auto& entry) { return entry.second.descriptor(); });
  if (readable) {
    missed_beats_[rank] = 0;
    if (!hear(rank, link)) {
      missed_beats_.erase(rank);
      return false;
    }
  }
  const std::lock_guard lock(mutex_);
  link.flush();
  thread_.await_room(socket, link.unsent_bytes() > 0);
  return true;
}

// Silence is counted in this thread's own beats, not by the clock, so that a job that is suspended
// as a whole wakes up in good health.
void ControlPlane::beat() {
  constexpr int kLimit = ControlThread::kBeatsPerTimeout;
  for (auto& [rank, missed] : missed_beats_) {
    Link& link = links_.at(rank);
    if (missed < kLimit && ++missed == kLimit) {
      const std::string why = peer_is_stopped(link.descriptor())
                                  ? "its process is stopped"
                                  : cat("it is frozen, or cut off from rank ", job_ranks_[rank_]);
      announce_loss(
          rank, Origin::kSilentPeer,
          cat("sent no heartbeat for ", whole_seconds(thread_.heartbeat_timeout()), " s: ", why));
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
  if (const auto& reader = readers_[box]) reader(mail);
}

// With the mutex held.
void ControlPlane::send(Link& link, Header header, std::string_view text) {
  std::string message;
  append_record(message, header);
  link.send(message.append(text));
  if (link.unsent_bytes() > 0 && !closing_) thread_.await_room(link.descriptor(), true);
}

}  // namespace ringfuse

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "control/control_thread.h"
#include "control/link.h"
#include "core/health.h"
#include "core/os/file_descriptor.h"

namespace ringfuse {

// Sockets to a few other ranks, by rank. Over the whole job they form a tree, in which a
// parent's rank is lower than its children's.
using Links = std::map<int, FileDescriptor>;

// Mail of one kind has its own reader.
enum class Mailbox : std::uint32_t { kStalls, kInspection, kFailureSnapshots, kWakeUps, kRecalls };

// Whose doing it is that a job cannot go on. A silent peer may never exit by itself.
enum class Origin : std::uint8_t { kThisRank, kPeer, kSilentPeer };

// Spreads the news that a rank has left or failed. A stuck transfer shows only a silent neighbour,
// so this runs on the control thread, asleep on sockets, outside MPI and the engine's locks. The
// kernel closes a dead process's sockets, which is how its neighbours learn of it. A frozen one, or
// a cut link, shows in missing heartbeats.
class ControlPlane final : ControlThread::Client {
 public:
  // `on_news` runs, on any thread, after each change to `health`. Messages call the ranks by their
  // `job_ranks`.
  ControlPlane(ControlThread& thread, int rank, std::span<const int> job_ranks, Links links,
               Health& health, std::function<void()> on_news);
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;
  ~ControlPlane() { close(); }

  // A `snapshot` goes with the news, to `Mailbox::kFailureSnapshots`.
  void announce_leave(std::uint64_t last_round, const std::string& snapshot = {});
  // A leave with a reason of its own.
  void announce_giving_up(std::uint64_t last_round, const std::string& reason);
  void announce_failure(const std::string& cause);
  // For one that another set of ranks has heard of.
  void relay_failure(const std::string& reason);

  // MPI cannot wake a rank, so one that has waited long looks seldom, and says so. The next rank to
  // come then sends the others an empty mail to `Mailbox::kWakeUps`. Either crosses a link once,
  // however many ranks say it.
  void announce_dozing() { spread_dozing(true, rank_); }
  void wake_dozers() {
    if (anyone_dozes_) spread_dozing(false, rank_);
  }

  // Mail is dropped where a peer has long stopped reading.
  void mail_all(Mailbox box, std::string_view mail);
  // `addressee` is rank 0, or one whose `mail_all` has come here.
  void mail_to(int addressee, Mailbox box, std::string_view mail);
  // `reader` runs on the control thread. The previous one is not running once this returns.
  void receive_mail(Mailbox box, std::function<void(std::string_view)> reader);

  // The job's numbers of the linked ranks, and whether each one's process is known to be stopped.
  std::map<int, bool> neighbours();

  // Of the latest change to `health`.
  [[nodiscard]] Origin origin() const;

  // At most so many other ranks can still be heard.
  [[nodiscard]] std::size_t most_in_reach() const;

  // Tells the neighbours that the silence to come is no death.
  void close();

 private:
  struct Header;

  bool serve(int socket, bool readable) override;
  void beat() override;
  bool hear(int source, Link& link);
  void announce_loss(int lost, Origin origin, const std::string& how);
  void forward(Header header, std::string_view mail, int source);
  void spread(Header news, const std::string& text, int source);
  void spread_dozing(bool dozes, int source);
  void deliver(Mailbox box, std::string_view mail);
  void send(Link& link, Header header, std::string_view text);

  ControlThread& thread_;
  int rank_;
  std::span<const int> job_ranks_;
  Health& health_;
  std::function<void()> on_news_;
  std::map<int, int> missed_beats_;  // The control thread's. For each link that has not ended.
  mutable std::mutex mutex_;  // Serialises sends, and guards `origin_` and the closing of `links_`.
  std::map<int, Link> links_;
  std::map<int, int> routes_;  // For each rank that has mailed all, the neighbour towards it.
  bool closing_ = false;
  Origin origin_ = Origin::kThisRank;
  std::atomic<bool> heard_of_loss_{false};
  std::atomic<bool> alone_{false};  // Its only link is lost.
  std::atomic<bool> anyone_dozes_{false};
  std::mutex reader_mutex_;
  std::map<Mailbox, std::function<void(std::string_view)>> readers_;
  std::mutex closing_mutex_;
};

}  // namespace ringfuse

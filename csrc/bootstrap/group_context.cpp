#include "bootstrap/group_context.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <iomanip>
#include <numeric>
#include <stdexcept>

#include "collectives/side_channel.h"
#include "core/hash.h"
#include "core/os/cgroup.h"
#include "core/release.h"
#include "core/text.h"
#include "net/local_socket.h"
#include "net/tcp_handshake.h"
#include "net/tcp_socket.h"
#include "shm/host_group.h"
#include "transport/subset_transport.h"

namespace ringfuse {
namespace {

struct JobStart {
  static JobStart now() { return {std::time(nullptr), make_secret()[0]}; }

  [[nodiscard]] std::string name() const {
    std::tm parts{};
    gmtime_r(&time, &parts);
    return cat(std::put_time(&parts, "%Y%m%d-%H%M%S-"), std::hex, std::setw(8), std::setfill('0'),
               std::uint32_t(random));
  }

  std::time_t time;
  std::uint64_t random;
};

// How a rank introduces itself to the others.
struct Card {
  std::uint64_t fusion_threshold;
  std::uint64_t force_ring;
  std::uint64_t autotune;
  std::int64_t heartbeat_seconds;
  JobStart christening;
  std::uint64_t host_id;
  std::uint64_t network_stack;
  Secret local_address;
  Secret salt;
  Secret secret_id;  // Equal among ranks that have the same job secret.
  double cpu_quota;
  cpu_set_t cores;
};

class Handshake {
 public:
  Handshake(const GroupContext& group, const Settings& settings, const Health& health,
            Interrupter* interrupter, std::optional<Duration> patience)
      : settings_(settings),
        job_ranks_(group.job_ranks),
        log_{settings.log_level, group.job_rank()},
        channel_(*group.transport, kSetupTag, health, interrupter, patience),
        rank_(group.transport->rank()) {}

  // A host is the ranks that can reach each other's Unix sockets. Each calls the lowest.
  Topology find_hosts() {
    require_one_release(channel_.allgather(Release()), job_ranks_);
    Card mine{settings_.fusion_threshold,
              settings_.force_ring ? 1U : 0U,
              settings_.autotune ? 1U : 0U,
              whole_seconds(settings_.heartbeat_timeout),
              JobStart::now(),
              Hash().add(settings_.host_id).value(),
              network_stack_id(),
              make_secret(),
              make_secret(),
              derive(settings_.secret, {}),
              cpu_quota(),
              {}};
    sched_getaffinity(0, sizeof mine.cores, &mine.cores);
    const FileDescriptor listener = listen_locally(mine.local_address);
    cards_ = channel_.allgather(mine);
    require_equal_settings();

    int leader = 0;
    for (; leader < rank_; ++leader) {
      if (cards_[leader].host_id != mine.host_id) continue;
      FileDescriptor link = connect_locally(cards_[leader].local_address);
      if (link && greet(link, secret_of(leader), rank_)) {
        links_[leader] = std::move(link);
        break;
      }
    }
    Topology hosts(rank_, channel_.allgather(leader));
    bool complete = true;
    if (leader == rank_) {
      const auto members = std::span(hosts.local().ranks).subspan(1);
      links_ = admit(listener, secret_of(rank_), members, deadline());
      complete = links_.size() == members.size();
    }
    require_of_all(complete, "could not accept the other ranks of its host");
    return hosts;
  }

  // Null on every rank if any cannot have one.
  std::shared_ptr<Segment> share_segment(const Team& local) {
    const std::size_t bytes = HostGroup::segment_bytes(local.size());
    std::shared_ptr<Segment> segment;
    try {
      FileDescriptor file;
      if (local.index > 0) {
        file = receive_descriptor(links_.at(local.ranks[0]), deadline());
      } else if (local.size() > 1) {
        file = create_memory_file(bytes);
      }
      if (file || local.size() == 1) segment = std::make_shared<Segment>(std::move(file), bytes);
    } catch (const Error& error) {
      log_(LogLevel::kWarning, error.what());
    }
    if (local.index == 0) {
      const FileDescriptor none;
      for (const auto& [member, link] : links_)
        send_descriptor(link, segment ? segment->file() : none);
    }
    const std::vector<int> without = ranks_where(segment == nullptr);
    if (without.empty()) return segment;
    if (rank_ == 0) {
      log_(LogLevel::kWarning, "no shared memory on ", format_ranks(without),
           "; all ranks will use the slower network path");
    }
    return nullptr;
  }

  // Links the leaders in a binary tree over TCP.
  void link_hosts(const Team& leaders) {
    if (leaders.size() == 1) return;
    const auto on_my_stack = [&](int rank) {
      return cards_[rank].network_stack == cards_[rank_].network_stack;
    };
    std::vector<int> children;
    for (const int child : {2 * leaders.index + 1, 2 * leaders.index + 2}) {
      if (leaders.includes_me() && child < leaders.size()) children.push_back(leaders.ranks[child]);
    }
    TcpEndpoint endpoint{};
    FileDescriptor listener;
    if (!children.empty()) {
      listener = listen_on_tcp(std::all_of(children.begin(), children.end(), on_my_stack), endpoint,
                               settings_.interfaces);
    }
    const std::vector<TcpEndpoint> endpoints = channel_.allgather(endpoint);

    bool linked = true;
    if (leaders.index > 0) {
      const int parent = leaders.ranks[(leaders.index - 1) / 2];
      links_[parent] = call_over_tcp(endpoints[parent], on_my_stack(parent), secret_of(parent),
                                     rank_, deadline());
      linked = bool(links_[parent]);
      if (linked) {
        watch_for_silence(links_[parent]);
      } else {
        log_(LogLevel::kError, "cannot reach rank ", job_ranks_[parent], " at ",
             describe(endpoints[parent]));
      }
    }
    Links admitted = admit_over_tcp(listener, secret_of(rank_), children, deadline());
    for (const auto& [child, link] : admitted) watch_for_silence(link);
    links_.merge(admitted);
    require_of_all(linked, "could not open a TCP connection to another host; check the firewall");
  }

  [[nodiscard]] int cores_of(const Team& local) const {
    cpu_set_t all{};
    for (const int member : local.ranks) CPU_OR(&all, &all, &cards_[member].cores);
    // Ranks that share a network share a container, and so its quota.
    const double quota = std::ceil(cards_[local.ranks[0]].cpu_quota);
    return int(std::min<double>(CPU_COUNT(&all), quota));
  }

  [[nodiscard]] std::string name() const { return cards_[0].christening.name(); }
  Links take_links() { return std::move(links_); }

 private:
  [[nodiscard]] TimePoint deadline() const { return Clock::now() + settings_.handshake_limit(); }

  // What a caller of `callee` must know. The cards cross the network in the clear, and the job's
  // secret never does. Only some ranks have one where a script has started an mpirun of its own.
  [[nodiscard]] Secret secret_of(int callee) const {
    const bool is_shared = std::all_of(cards_.begin(), cards_.end(), [&](const Card& card) {
      return card.secret_id == cards_[0].secret_id;
    });
    return derive(is_shared ? settings_.secret : "", cards_[callee].salt);
  }

  std::vector<int> ranks_where(bool condition) {
    std::vector<int> ranks;
    for (const int rank : channel_.allgather(condition ? rank_ : -1)) {
      if (rank >= 0) ranks.push_back(job_ranks_[rank]);
    }
    return ranks;
  }

  void require_of_all(bool condition, std::string_view failure) {
    const std::vector<int> failed = ranks_where(!condition);
    if (!failed.empty()) throw Error(cat(format_ranks(failed), ' ', failure));
  }

  void require_equal_settings() const {
    const auto require_equal = [&](std::string_view what, auto value_of) {
      std::vector<std::string> values;
      for (const Card& card : cards_) values.push_back(cat(value_of(card)));
      const std::string disagreement = format_disagreement(values, job_ranks_);
      if (disagreement.empty()) return;
      throw std::invalid_argument(cat(what, " must be the same on all ranks: ", disagreement));
    };
    require_equal("HOROVOD_FUSION_THRESHOLD (or RINGFUSE_FUSION_THRESHOLD)",
                  [](const Card& card) { return card.fusion_threshold; });
    require_equal("RINGFUSE_ALGORITHM",
                  [](const Card& card) { return card.force_ring != 0 ? "ring" : "auto"; });
    require_equal("HOROVOD_AUTOTUNE (or RINGFUSE_AUTOTUNE)",
                  [](const Card& card) { return card.autotune; });
    require_equal("RINGFUSE_HEARTBEAT_TIMEOUT_SECONDS",
                  [](const Card& card) { return card.heartbeat_seconds; });
  }

  const Settings& settings_;
  std::span<const int> job_ranks_;
  Log log_;
  SideChannel channel_;
  int rank_;
  std::vector<Card> cards_;
  Links links_;
};

std::vector<int> all_ranks_of(const Transport& transport) {
  std::vector<int> ranks(transport.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

GroupContext connect(std::shared_ptr<Transport> transport, std::vector<int> job_ranks,
                     const Settings& settings, const Health& health, Interrupter* interrupter,
                     std::optional<Duration> patience) {
  const Topology apart(transport->rank(), all_ranks_of(*transport));
  GroupContext group{std::move(transport), std::move(job_ranks), apart, apart, nullptr, {}, 1};
  try {
    if (apart.size() > 1) {
      Handshake handshake(group, settings, health, interrupter, patience);
      group.hosts = handshake.find_hosts();
      if (!settings.force_ring) group.segment = handshake.share_segment(group.hosts.local());
      if (group.segment) group.topology = group.hosts;
      handshake.link_hosts(group.hosts.leaders());
      group.links = handshake.take_links();
      group.name = handshake.name();
      group.host_cores = handshake.cores_of(group.hosts.local());
    } else {
      group.name = JobStart::now().name();
    }
  } catch (const Error&) {
    group.transport->note_failure();  // The peers may still be waiting for this rank.
    throw;
  }
  if (!group.segment) {
    group.segment = std::make_shared<Segment>(FileDescriptor(), HostGroup::segment_bytes(1));
  }
  return group;
}

// Takes the next set number whose tags are free. The numbers go round the blocks of tags, and pass
// over one that a member still uses, or on which a message between members was never received.
std::shared_ptr<Transport> claim_tags(const GroupContext& job, const std::vector<int>& ranks,
                                      SubsetHistory& history, SideChannel& members) {
  const int largest = job.transport->largest_tag();
  const int blocks = largest / kTagsPerSet - 1;  // The first is the job's.
  history.last_set = std::ranges::max(members.allgather(history.last_set));
  for (int tried = 0; tried < blocks; ++tried) {
    const int index = 1 + history.last_set++ % blocks;
    std::shared_ptr<TagBlock>& block = history.tag_blocks[index];
    if (!block) block = std::make_shared<TagBlock>();
    if (history.last_set > blocks) {
      using Use = std::array<std::int64_t, 2>;
      Use all{};
      for (const auto [in_use, balance] :
           members.allgather(Use{block->in_use, block->balance_with(ranks)})) {
        all = {all[0] + in_use, all[1] + balance};
      }
      if (all != Use{}) continue;
    }
    return std::make_shared<SubsetTransport>(job.transport, ranks, index, block);
  }
  throw Error(cat("this MPI has tags for ", blocks, " process sets at a time (MPI_TAG_UB is ",
                  largest, "); remove the sets that are no longer used, or run over TCP"));
}

}  // namespace

GroupContext connect_ranks(std::unique_ptr<Transport> transport, const Settings& settings) {
  const Health health;  // Stays whole: until the links exist, only a deadline shows a death.
  const std::vector<int> ranks = all_ranks_of(*transport);
  // Twice the limit, so that a rank whose own step ran out is heard to say why.
  GroupContext group = connect(std::move(transport), ranks, settings, health, nullptr,
                               2 * settings.handshake_limit());
  Log{settings.log_level, group.job_rank()}(
      LogLevel::kInfo, "one of ", ranks.size(), " ranks, ", group.hosts.local().size(),
      " of them on this host, which gives them ", group.host_cores, " cores; shares memory with ",
      format_ranks(group.topology.local().ranks));
  return group;
}

GroupContext connect_subset(const GroupContext& job, const std::vector<int>& ranks,
                            SubsetHistory& history, const Settings& settings, const Health& health,
                            Interrupter* interrupter) {
  SubsetTransport members(job.transport, ranks);
  SideChannel channel(members, kSubsetTag, health, interrupter);
  GroupContext group =
      connect(claim_tags(job, ranks, history, channel), ranks, settings, health, interrupter, {});
  group.set = history.last_set;
  // The ranks outside the subset use their cores too.
  group.host_cores = job.host_cores * group.hosts.local().size() / job.hosts.local().size();
  return group;
}

}  // namespace ringfuse

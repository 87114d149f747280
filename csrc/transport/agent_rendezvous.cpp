// The other end is in python/ringfuse/_launch/agent.py. A request is the job's secret, a `Request`,
// the members and the payload. A reply is a `Reply`, and then the payloads or the reason.
#include "transport/agent_rendezvous.h"

#include <algorithm>

#include "control/local_socket.h"
#include "core/bytes.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

struct Request {
  std::int32_t rank;
  std::uint32_t members;
  std::uint32_t payload_bytes;
};

struct Reply {
  std::uint32_t succeeded;
  std::uint32_t bytes;
};

}  // namespace

Rendezvous meet_through_agent(const std::string& address, const std::string& secret, int own_rank,
                              const std::vector<int>& members) {
  const auto allgather = [=](const std::string& payload) {
    const FileDescriptor agent = connect_locally(address);
    const Request request{own_rank, std::uint32_t(members.size()), std::uint32_t(payload.size())};
    Reply reply{};
    // No deadline: a rank may come late to `init`, and the launcher reports one that has ended.
    const bool answered = agent && send_all(agent, std::as_bytes(std::span(secret))) &&
                          send_all(agent, bytes_of(request)) &&
                          send_all(agent, std::as_bytes(std::span(members))) &&
                          send_all(agent, std::as_bytes(std::span(payload))) &&
                          receive_all(agent, writable_bytes_of(reply), kNever);
    std::string answer(reply.bytes, '\0');
    if (!answered || !receive_all(agent, std::as_writable_bytes(std::span(answer)), kNever)) {
      throw Error("the launcher that started this process has ended, or refused RINGFUSE_SECRET");
    }
    if (reply.succeeded == 0) throw ShutdownError(answer);
    return answer;
  };
  const auto place = std::find(members.begin(), members.end(), own_rank) - members.begin();
  return {int(place), int(members.size()), allgather};
}

}  // namespace ringfuse

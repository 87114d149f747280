// python/ringfuse/_launch/rank_client.py describes the protocol.
#include "control/agent_client.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "net/local_socket.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

using Json = nlohmann::json;

constexpr std::chrono::seconds kReportLimit{2};
constexpr std::string_view kHexDigits = "0123456789abcdef";

// Null if no reply came.
Json ask(const std::string& agent, const char* kind, const Json& detail, TimePoint deadline) {
  const FileDescriptor socket = connect_locally(agent);
  const std::string request = Json::array({kind, detail}).dump() + '\n';
  if (!socket || !send_all(socket, std::as_bytes(std::span(request)))) return nullptr;
  std::string reply;
  std::array<char, 4096> piece{};
  while (!reply.ends_with('\n')) {
    if (!wait_for_socket(socket, POLLIN, deadline)) return nullptr;
    const auto received = recv(socket.get(), piece.data(), piece.size(), 0);
    if (received <= 0) return nullptr;
    reply.append(piece.data(), std::size_t(received));
  }
  return Json::parse(reply);
}

std::string to_hex(const std::string& bytes) {
  std::string hex;
  for (const unsigned char byte : bytes) hex += {kHexDigits[byte >> 4], kHexDigits[byte & 15]};
  return hex;
}

std::string from_hex(const std::string& hex) {
  std::string bytes;
  for (std::size_t i = 0; i + 1 < hex.size(); i += 2) {
    bytes += char(kHexDigits.find(hex[i]) << 4 | kHexDigits.find(hex[i + 1]));
  }
  return bytes;
}

}  // namespace

std::string fetch_job_secret(const std::string& agent) {
  const Json reply = ask(agent, "secret", nullptr, kNever);
  return reply.is_null() ? "" : reply.at(1).get<std::string>();
}

void report_peer_failure(const std::string& agent, bool peer_is_silent) {
  ask(agent, "failure", {{"cause", peer_is_silent ? "silent peer" : "peer"}},
      Clock::now() + kReportLimit);
}

Rendezvous agent_rendezvous(const std::string& agent, int own_rank, const std::vector<int>& members,
                            Duration patience) {
  const auto allgather = [=](const std::string& payload) {
    const TimePoint deadline = Clock::now() + patience;
    const Json reply =
        ask(agent, "allgather", {{"members", members}, {"payload", to_hex(payload)}}, deadline);
    if (reply.is_null() && Clock::now() >= deadline) throw Error(not_all_came_within(patience));
    if (reply.is_null()) {
      throw Error("the launcher that started this process has ended, or is another user's");
    }
    const auto detail = reply.at(1).get<std::string>();
    if (reply.at(0) != "gathered") throw ShutdownError(detail);
    return from_hex(detail);
  };
  const auto place = std::find(members.begin(), members.end(), own_rank) - members.begin();
  return {int(place), int(members.size()), allgather};
}

}  // namespace ringfuse

#include "core/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <optional>
#include <stdexcept>

namespace ringfuse {
namespace {

constexpr std::uint64_t kSmallestTimeline = 4096;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

template <class Integer>
bool parse_integer(std::string_view text, Integer& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

bool parse_switch(std::string_view text, bool& value) {
  std::int64_t number = 0;
  if (!parse_integer(text, number)) return false;
  value = number > 0;
  return true;
}

bool parse_seconds(std::string_view text, std::uint32_t least, Duration& value) {
  std::uint32_t seconds = 0;
  if (!parse_integer(text, seconds)) return false;
  value = std::chrono::seconds(std::max(seconds, least));
  return true;
}

// Sets `value` to the position of `text` among `choices`, in any letter case.
template <class Value>
bool parse_choice(std::string_view text, std::span<const std::string_view> choices, Value& value) {
  const auto found = std::find_if(choices.begin(), choices.end(), [&](std::string_view choice) {
    return std::equal(text.begin(), text.end(), choice.begin(), choice.end(),
                      [](unsigned char a, unsigned char b) { return std::tolower(a) == b; });
  });
  value = Value(found - choices.begin());
  return found != choices.end();
}

struct Variable {
  std::string_view name;
  std::string_view allowed;
  bool (*parse)(std::string_view text, Settings& settings);
};

constexpr std::string_view kSwitch = "an integer: 0 for off, 1 for on";
constexpr std::array<std::string_view, 2> kAlgorithms{"auto", "ring"};

constexpr std::array kVariables{
    Variable{"FUSION_THRESHOLD", "a whole number of bytes, or 0 to turn fusion off",
             [](auto text, auto& to) { return parse_integer(text, to.fusion_threshold); }},
    Variable{"ALGORITHM", "auto or ring",
             [](auto text, auto& to) { return parse_choice(text, kAlgorithms, to.force_ring); }},
    Variable{"AUTOTUNE", kSwitch,
             [](auto text, auto& to) { return parse_switch(text, to.autotune); }},
    Variable{"TIMELINE", "a file's path, or DYNAMIC",
             [](auto text, auto& to) {
               to.timeline = text == "DYNAMIC" ? "" : text;
               return true;
             }},
    Variable{"TIMELINE_MARK_CYCLES", kSwitch,
             [](auto text, auto& to) { return parse_switch(text, to.timeline_mark_cycles); }},
    Variable{"TIMELINE_MAX_BYTES", "a whole number of bytes, 4096 or more",
             [](auto text, auto& to) {
               return parse_integer(text, to.timeline_max_bytes) &&
                      to.timeline_max_bytes >= kSmallestTimeline;
             }},
    Variable{"STALL_CHECK_DISABLE", kSwitch,
             [](auto text, auto& to) { return parse_switch(text, to.stall_check_disable); }},
    Variable{"STALL_CHECK_TIME_SECONDS", "a whole number of seconds",
             [](auto text, auto& to) { return parse_seconds(text, 1, to.stall_warning); }},
    Variable{"STALL_SHUTDOWN_TIME_SECONDS", "a whole number of seconds, or 0 for never",
             [](auto text, auto& to) { return parse_seconds(text, 0, to.stall_shutdown); }},
    Variable{"HEARTBEAT_TIMEOUT_SECONDS", "a whole number of seconds, or 0 for none",
             [](auto text, auto& to) { return parse_seconds(text, 0, to.heartbeat_timeout); }},
    Variable{"INIT_TIMEOUT_SECONDS", "a whole number of seconds",
             [](auto text, auto& to) { return parse_seconds(text, 1, to.init_timeout); }},
    Variable{"GPU_TIMEOUT_SECONDS", "a whole number of seconds, or 0 for none",
             [](auto text, auto& to) { return parse_seconds(text, 0, to.gpu_timeout); }},
    Variable{"FAILURE_RECORDS", kSwitch,
             [](auto text, auto& to) {
               bool keep = true;
               const bool valid = parse_switch(text, keep);
               if (!keep) to.failure_records.clear();
               return valid;
             }},
    Variable{"LOG_LEVEL", "trace, debug, info, warning, error or fatal",
             [](auto text, auto& to) { return parse_choice(text, kLogLevelNames, to.log_level); }},
    Variable{"MPI_THREADS_DISABLE", kSwitch,
             [](auto text, auto& to) { return parse_switch(text, to.mpi_threads_disable); }},
    Variable{"GLOO_IFACE", "names of network interfaces, with commas between",
             [](auto text, auto& to) {
               to.interfaces = text;
               std::erase(to.interfaces, ' ');
               return true;
             }},
    Variable{"SECRET", "any text",
             [](auto text, auto& to) {
               to.secret = text;
               return true;
             }},
    Variable{"HOST_ID", "any text",
             [](auto text, auto& to) {
               to.host_id = text;
               return true;
             }},
};

// As in python/ringfuse/_base/environment.py.
std::string folder_in_home(const Environment& environment, std::string_view name) {
  const char* given = environment("RINGFUSE_HOME");
  const std::string_view home = given != nullptr && *given != '\0' ? given : "~/.ringfuse";
  if (!home.starts_with("~/")) return cat(home, '/', name);
  const char* user_home = environment("HOME");
  return user_home == nullptr ? "" : cat(user_home, home.substr(1), '/', name);
}

}  // namespace

Settings read_settings(const Environment& environment) {
  Settings settings;
  settings.failure_records = folder_in_home(environment, "failures");
  settings.meetings = folder_in_home(environment, "rendezvous");
  const char* elastic = environment("HOROVOD_ELASTIC");
  settings.elastic = elastic != nullptr && std::string_view(elastic) == "1";
  if (const char* agent = environment("RINGFUSE_AGENT")) settings.agent = agent;
  for (const Variable& variable : kVariables) {
    for (const char* prefix : {"RINGFUSE_", "HOROVOD_"}) {
      const std::string name = cat(prefix, variable.name);
      const char* raw = environment(name.c_str());
      const std::string_view text = trimmed(raw == nullptr ? "" : raw);
      if (text.empty()) continue;
      if (!variable.parse(text, settings)) {
        throw std::invalid_argument(
            cat(name, " is '", text, "', but it must be ", variable.allowed));
      }
      break;
    }
  }
  return settings;
}

}  // namespace ringfuse

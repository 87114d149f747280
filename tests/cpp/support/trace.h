#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "net/socket.h"
#include "support/job.h"

namespace ringfuse::test {

// Runs the job, and returns the algorithm of each of rank 0's transfers, as its timeline has them.
inline std::vector<std::string> algorithms_in(Job job,
                                              const std::function<void(Communicator&)>& body) {
  job.settings.timeline =
      std::filesystem::temp_directory_path() / cat("ringfuse-test-", make_secret()[0], ".json");
  job.run(body);
  std::vector<std::string> algorithms;
  for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream(job.settings.timeline))) {
    if (event["pid"] == 0 && event.value("cat", "") == "transfer") {
      algorithms.push_back(event["args"]["algorithm"]);
    }
  }
  std::filesystem::remove(job.settings.timeline);
  return algorithms;
}

}  // namespace ringfuse::test

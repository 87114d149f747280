#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <string>
#include <thread>

#include "core/clock.h"
#include "core/os/file_descriptor.h"

namespace ringfuse::test {

// Collects standard error while it lives, and passes it on at the end if the test has failed.
class CapturedLog {
 public:
  CapturedLog() { dup2(file_.get(), STDERR_FILENO); }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() {
    dup2(original_.get(), STDERR_FILENO);
    const std::string all = text();
    if (testing::Test::HasFailure() || all.find("Sanitizer") != std::string::npos) {
      std::fputs(all.c_str(), stderr);
    }
  }

  [[nodiscard]] std::string text() const {
    std::string all;
    std::array<char, 4096> piece{};
    while (true) {
      const auto count = pread(file_.get(), piece.data(), piece.size(), off_t(all.size()));
      if (count <= 0) return all;
      all.append(piece.data(), std::size_t(count));
    }
  }

  [[nodiscard]] int count(const std::string& part) const {
    const std::string all = text();
    int found = 0;
    for (auto at = all.find(part); at != std::string::npos; at = all.find(part, at + 1)) ++found;
    return found;
  }

  void await(const std::string& part, int times = 1) const {
    const TimePoint deadline = Clock::now() + std::chrono::seconds(30);
    while (count(part) < times) {
      ASSERT_LT(Clock::now(), deadline) << "never logged: " << part;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

 private:
  FileDescriptor original_{dup(STDERR_FILENO)};
  FileDescriptor file_{memfd_create("log", MFD_CLOEXEC)};
};

}  // namespace ringfuse::test

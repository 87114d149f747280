#include "transport/file_rendezvous.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <memory>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr Duration kWarningTime = 10s;
constexpr Duration kLongestPause = 200ms;
constexpr const char* kWayOut =
    ". Without a home that all hosts share, set RINGFUSE_HOME to a shared folder, or use "
    "`srun --mpi=pmix`";

// In step S, rank R writes the file S.R. Rank 0 joins them as S.0, which the others read.
class Meeting {
 public:
  Meeting(const Settings& settings, const std::string& name, int rank, int size)
      : folder_(fs::path(settings.meetings) / name),
        patience_(settings.init_timeout),
        log_{settings.log_level, rank},
        rank_(rank),
        size_(size) {
    if (settings.meetings.empty()) throw Error(cat("HOME is not set", kWayOut));
    std::error_code ignored;
    fs::create_directories(settings.meetings, ignored);
    struct stat folder {};
    if ((mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
        lstat(folder_.c_str(), &folder) != 0) {
      throw Error(with_errno(cat("the tasks of srun cannot meet in ", folder_)) + kWayOut);
    }
    if (folder.st_uid != geteuid() || (folder.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
      throw Error(
          cat("the tasks of srun cannot meet in ", folder_, ", as it is not private", kWayOut));
    }
  }
  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;

  // Rank 0 is the last to need the folder, since all the others call it afterwards.
  ~Meeting() {
    std::error_code ignored;
    if (rank_ == 0) {
      fs::remove_all(folder_, ignored);
    } else if (std::uncaught_exceptions() > 0) {
      fs::remove(file_of(rank_), ignored);
      fs::remove(folder_, ignored);
    }
  }

  std::string allgather(const std::string& mine) {
    ++step_;
    if (rank_ != 0) {
      write(mine);
      await({0});
      return read(0);
    }
    std::vector<int> others(size_ - 1);
    std::iota(others.begin(), others.end(), 1);
    await(others);
    std::string all = mine;
    for (const int rank : others) all += read(rank);
    write(all);
    return all;
  }

 private:
  [[nodiscard]] fs::path file_of(int rank) const { return folder_ / cat(step_, '.', rank); }

  void write(const std::string& bytes) const {
    const fs::path part = folder_ / cat("part.", rank_);
    std::ofstream file(part, std::ios::binary);
    file << bytes;
    file.close();
    if (!file || rename(part.c_str(), file_of(rank_).c_str()) != 0) {
      throw Error(with_errno(cat("cannot write ", part)) + kWayOut);
    }
  }

  [[nodiscard]] std::string read(int rank) const {
    std::ifstream file(file_of(rank), std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  // It lists the folder, because NFS remembers for a while that a name was not found.
  void await(std::vector<int> ranks) const {
    const TimePoint start = Clock::now();
    for (bool has_warned = false;;) {
      std::error_code error;
      const std::set<fs::path> files(fs::directory_iterator(folder_, error), {});
      if (error) throw ShutdownError(cat("the job cannot start: rank 0 has left ", folder_));
      std::erase_if(ranks, [&](int rank) { return files.contains(file_of(rank)); });
      if (ranks.empty()) return;
      const Duration waited = Clock::now() - start;
      const auto who = [&] {
        return cat("no word from ", format_ranks(ranks), " in ", folder_, kWayOut);
      };
      if (waited > patience_) throw Error(cat(not_all_came_within(patience_), ": ", who()));
      if (rank_ == 0 && waited > kWarningTime && !std::exchange(has_warned, true)) {
        log_(LogLevel::kWarning, "init still has ", who());
      }
      std::this_thread::sleep_for(std::min<Duration>(1ms + waited / 8, kLongestPause));
    }
  }

  fs::path folder_;
  Duration patience_;
  Log log_;
  int rank_;
  int size_;
  int step_ = 0;
};

}  // namespace

Rendezvous file_rendezvous(const Settings& settings, const std::string& name, int rank, int size) {
  const auto meeting = std::make_shared<Meeting>(settings, name, rank, size);
  return {rank, size, [meeting](const std::string& mine) { return meeting->allgather(mine); }};
}

}  // namespace ringfuse

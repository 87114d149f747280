#include "bench/race.h"

#include <algorithm>
#include <chrono>
#include <tuple>
#include <vector>

namespace ringfuse::bench {
namespace {

constexpr double kSecondsPerSample = 2e-3;
constexpr double kSecondsPerContestant = 0.25;
constexpr int kFewestSamples = 7;
constexpr int kMostSamples = 51;

double seconds_per_call(const PhaseTimer& phase_timer, const Call& call, int calls) {
  call();  // Otherwise each pays for the caches as its rival left them.
  phase_timer.finish();
  std::ignore = phase_timer.slowest(0);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) call();
  phase_timer.finish();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  return phase_timer.slowest(taken.count() / calls);
}

}  // namespace

Timings race(const PhaseTimer& phase_timer, const std::map<std::string, Contestant>& contestants) {
  Timings timings;
  double slowest = 0;
  for (const auto& [name, contestant] : contestants) {
    timings[name].second = contestant.check();
    slowest = std::max(slowest, seconds_per_call(phase_timer, contestant.call, 1));
  }
  const int batch = std::max(1, int(kSecondsPerSample / slowest));
  const int samples =
      std::clamp(int(kSecondsPerContestant / (slowest * batch)) | 1, kFewestSamples, kMostSamples);
  std::map<std::string, std::vector<double>> seconds;
  for (int sample = 0; sample < samples; ++sample) {
    for (const auto& [name, contestant] : contestants)
      seconds[name].push_back(seconds_per_call(phase_timer, contestant.call, batch));
  }
  for (const auto& [name, contestant] : contestants) {
    std::sort(seconds[name].begin(), seconds[name].end());
    timings[name].first = 1e6 * seconds[name][samples / 2];
    timings[name].second += contestant.check();
  }
  return timings;
}

Timings race(const Course& course, const std::map<std::string, Call>& calls) {
  std::map<std::string, Contestant> contestants;
  for (const auto& entry : calls) {
    contestants[entry.first] = {entry.second, [&] { return course.check(entry.second); }};
  }
  return race(course, contestants);
}

}  // namespace ringfuse::bench

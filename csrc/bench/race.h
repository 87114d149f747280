#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace ringfuse::bench {

// A median time in microseconds, of the slowest rank; and the wrong elements, over all ranks.
using Timings = std::map<std::string, std::pair<double, std::int64_t>>;
using Call = std::function<void()>;

// Every sum is exact in float32, and the period is prime, so that a misplaced slice shows.
inline float input_value(std::size_t tensor, std::size_t index, int rank) {
  return float((tensor + index) % 251 + rank);
}
inline float summed_value(std::size_t tensor, std::size_t index, int ranks) {
  return float(ranks) * (input_value(tensor, index, 0) + float(ranks - 1) / 2);
}

// How the ranks time a call together. All of these are collective.
class PhaseTimer {
 public:
  virtual ~PhaseTimer() = default;
  // The largest of the ranks' values, once all have given theirs.
  [[nodiscard]] virtual double slowest(double seconds) const = 0;
  // Waits for the work that calls have left running.
  virtual void finish() const {}
};

// Tensors that all contestants work on.
class Course : public PhaseTimer {
 public:
  // The number of wrong elements after one `call` on fresh inputs.
  [[nodiscard]] virtual std::int64_t check(const Call& call) const = 0;
};

struct Contestant {
  Call call;
  // The number of wrong elements, over all ranks, after one call on fresh inputs.
  std::function<std::int64_t()> check;
};

// The contestants take turns, so that a noisy moment hurts all alike.
Timings race(const PhaseTimer& phase_timer, const std::map<std::string, Contestant>& contestants);
Timings race(const Course& course, const std::map<std::string, Call>& calls);

}  // namespace ringfuse::bench

#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "core/strided.h"

namespace ringfuse {
namespace {

// The multiples of a positive `stride`, from none to `most` of them.
struct Term {
  std::int64_t stride;
  std::int64_t most;
};

std::vector<Term> terms_of(const TensorView& tensor) {
  std::vector<Term> terms;
  for (const Axis& axis : merged_axes(tensor)) {
    if (axis.stride != 0 && axis.extent > 1)
      terms.push_back({std::abs(axis.stride), axis.extent - 1});
  }
  return terms;
}

std::int64_t reach_of(const std::vector<Term>& terms) {
  std::int64_t reach = 0;
  for (const Term& term : terms) reach += term.stride * term.most;
  return reach;
}

// Searches for a sum of one multiple from each term. With the longest strides first, slices of one
// array leave two or three candidates at each level.
class SumSearch {
 public:
  explicit SumSearch(std::vector<Term> terms) {
    std::ranges::sort(terms, std::greater(), &Term::stride);
    for (const Term& term : terms) {
      if (levels_.empty() || levels_.back().stride != term.stride) levels_.push_back({term.stride});
      levels_.back().most += term.most;
    }
    std::int64_t reach = 0;
    std::int64_t divisor = 0;
    for (std::size_t i = levels_.size(); i-- > 0;) {
      Level& level = levels_[i];
      level.reach_below = reach;
      level.divisor = divisor = std::gcd(divisor, level.stride);
      reach += level.stride * level.most;
    }
  }

  // NOLINTNEXTLINE(misc-no-recursion): one level for each stride
  bool finds_between(std::int64_t low, std::int64_t high, std::size_t depth = 0) {
    if (high < 0) return false;
    if (low <= 0 || --steps_left_ < 0) return true;
    if (depth == levels_.size()) return false;
    const Level& level = levels_[depth];
    if (high - high % level.divisor < low) return false;
    for (std::int64_t count = std::min(level.most, high / level.stride);
         count >= 0 && count * level.stride + level.reach_below >= low; --count) {
      const std::int64_t taken = count * level.stride;
      if (finds_between(low - taken, high - taken, depth + 1)) return true;
    }
    return false;
  }

 private:
  struct Level {
    std::int64_t stride;
    std::int64_t most = 0;
    std::int64_t reach_below = 0;  // The largest sum of the later levels.
    std::int64_t divisor = 0;      // Of every sum of this level and the later ones.
  };

  std::vector<Level> levels_;
  std::int64_t steps_left_ = std::int64_t{1} << 23;
};

}  // namespace

Extent extent_of(const TensorView& tensor) {
  const auto start = reinterpret_cast<std::intptr_t>(tensor.data);
  if (tensor.strides.empty()) return {start, start + std::intptr_t(tensor.bytes())};
  Extent extent{start, start + std::intptr_t(size_of(tensor.dtype))};
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    const std::int64_t reach = tensor.strides[d] * (tensor.shape[d] - 1);
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

// A byte of `a` counted up from its lowest, and one of `b` counted down from its highest, are the
// same if the two distances add up to the gap between those ends.
bool overlap(const TensorView& a, const TensorView& b) {
  const Extent of_a = extent_of(a);
  const Extent of_b = extent_of(b);
  if (!of_a.intersects(of_b)) return false;
  std::vector<Term> terms = terms_of(a);
  std::ranges::copy(terms_of(b), std::back_inserter(terms));
  const std::int64_t gap = of_b.end - 1 - of_a.begin;
  const auto within_elements = std::int64_t(size_of(a.dtype) + size_of(b.dtype)) - 2;
  return SumSearch(std::move(terms)).finds_between(gap - within_elements, gap);
}

bool same_elements(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  const auto walks_alike = [](const Axis& x, const Axis& y) {
    return x.extent == y.extent && x.stride == y.stride;
  };
  return a.strides == b.strides || std::ranges::equal(merged_axes(a), merged_axes(b), walks_alike);
}

// Two elements differ on some first axis. There one of them is a step or more ahead, and on the
// later axes either may be.
bool overlaps_itself(const TensorView& tensor) {
  if (tensor.strides.empty() || tensor.count() == 0) return false;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    if (tensor.strides[d] == 0 && tensor.shape[d] > 1) return true;
  }
  const auto slack = std::int64_t(size_of(tensor.dtype)) - 1;
  std::vector<Term> later = terms_of(tensor);
  std::ranges::sort(later, std::less(), &Term::stride);
  while (!later.empty()) {
    const Term first = later.back();
    later.pop_back();
    const std::int64_t target = reach_of(later) - first.stride;
    if (target + slack < 0) continue;  // As in any slice of an array: one step clears the rest.
    std::vector<Term> terms{{first.stride, first.most - 1}};
    for (const Term& term : later) terms.push_back({term.stride, 2 * term.most});
    if (SumSearch(std::move(terms)).finds_between(target - slack, target + slack)) return true;
  }
  return false;
}

}  // namespace ringfuse

// Seeded programs of mixed operations, which each rank submits in an order of its own.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>

#include "core/dtype.h"
#include "core/text.h"
#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

enum class Call { kAllreduce, kGrouped, kBroadcast, kAllgather };

// What all ranks know of one operation.
struct Step {
  Call call;
  DType dtype;
  std::int64_t rows;
  std::int64_t columns;
  int root;
  ReduceOptions options;

  [[nodiscard]] std::int64_t rows_on(int rank) const {
    return call == Call::kAllgather ? rows * ((rank + root) % 3) : rows;
  }
  [[nodiscard]] std::size_t scalars_on(int rank) const {
    return std::size_t(rows_on(rank) * columns) * (is_complex(dtype) ? 2 : 1);
  }

  // Small whole numbers, so that every order of summation gives one answer in every dtype. The
  // period is a prime, so that a misplaced slice shows.
  static constexpr std::size_t kPeriod = 61;
  [[nodiscard]] Scalar input(int rank, std::size_t index) const {
    const std::size_t mixed = (index % kPeriod + 1) * (rank + root + 2) * 2654435761U >> 13;
    if (dtype == DType::kBool) return Scalar(mixed % 2);
    if (options.op == ReduceOp::kProduct) return rank % 16 < 2 ? Scalar(1 + mixed % 2) : 1;
    return Scalar(mixed % 4);
  }

  [[nodiscard]] Scalar reduced(int ranks, std::size_t index) const {
    Scalar total = options.prescale * input(0, index);
    for (int rank = 1; rank < ranks; ++rank) {
      const Scalar value = options.prescale * input(rank, index);
      total = options.op == ReduceOp::kMin       ? std::min(total, value)
              : options.op == ReduceOp::kMax     ? std::max(total, value)
              : options.op == ReduceOp::kProduct ? total * value
                                                 : total + value;
    }
    total = total / (options.op == ReduceOp::kAverage ? ranks : 1) * options.postscale;
    std::uint64_t slot = 0;
    store(dtype, &slot, 0, is_integer(dtype) ? std::trunc(total) : total);
    return load(dtype, &slot, 0);
  }
};

std::vector<Step> make_program(int ranks, int steps, std::int64_t most_rows, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  std::vector<Step> program;
  for (int number = 0; number < steps; ++number) {
    Step step{pick(std::array{Call::kAllreduce, Call::kAllreduce, Call::kGrouped, Call::kBroadcast,
                              Call::kAllgather}),
              random() % 3 == 0 ? DType::kFloat32 : pick(reducible_dtypes()),
              pick(std::array<std::int64_t, 6>{0, 1, 2, 13, 97, most_rows}),
              pick(std::array{1, 3, 7}),
              int(random() % ranks),
              {.name = cat("step ", number), .op = ReduceOp::kSum}};
    if (step.call == Call::kAllgather) step.rows = (step.rows + ranks - 1) / ranks;
    if (step.call >= Call::kBroadcast) {
      if (random() % 8 == 0) step.dtype = DType::kBool;
    } else if (is_complex(step.dtype) || random() % 2 == 0) {
      step.options.op = pick(std::array{ReduceOp::kSum, ReduceOp::kAverage});
      if (!is_integer(step.dtype)) step.options.prescale = pick(std::array{1.0, 2.0});
      if (!is_integer(step.dtype)) step.options.postscale = pick(std::array{1.0, 0.25});
    } else {
      step.options.op = pick(std::array{ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct});
    }
    program.push_back(step);
  }
  return program;
}

// A matrix that is row-major, column-major, or walked backwards with gaps.
class Matrix {
 public:
  Matrix(const Step& step, int rank, std::uint64_t layout)
      : view_(allocate(step.dtype, {2 * step.rows_on(rank), step.columns})) {
    const auto element = std::int64_t(size_of(step.dtype));
    view_.shape[0] /= 2;
    view_.strides = {step.columns * element, element};
    if (layout % 4 == 0) view_.strides = {element, view_.shape[0] * element};
    if (layout % 4 == 1 && view_.count() > 0) {
      view_.strides = {-2 * step.columns * element, -2 * element};
      view_.data = static_cast<char*>(view_.data) + 2 * view_.bytes() - element;
    }
  }
  explicit Matrix(TensorView dense) : view_(std::move(dense)) {
    const auto element = std::int64_t(size_of(view_.dtype));
    view_.strides = {view_.shape[1] * element, element};
  }

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] Scalar get(std::size_t scalar) const { return load(view_.dtype, at(scalar), 0); }
  void set(std::size_t scalar, Scalar value) const { store(view_.dtype, at(scalar), 0, value); }

 private:
  [[nodiscard]] char* at(std::size_t scalar) const {
    const std::size_t parts = is_complex(view_.dtype) ? 2 : 1;
    const auto index = std::int64_t(scalar / parts);
    return static_cast<char*>(view_.data) + index / view_.shape[1] * view_.strides[0] +
           index % view_.shape[1] * view_.strides[1] + scalar % parts * size_of(view_.dtype) / 2;
  }

  TensorView view_;
};

// One rank's run of one step.
class Execution {
 public:
  Execution(Communicator& communicator, const Step& step, std::mt19937_64& random)
      : step_(step), rank_(communicator.rank()), ranks_(communicator.size()) {
    std::vector<TensorView> inputs;
    std::vector<TensorView> outputs;
    for (int member = 0; member < (step.call == Call::kGrouped ? 2 : 1); ++member) {
      const Matrix& input = inputs_.emplace_back(step, rank_, random());
      for (std::size_t i = 0; i < step.scalars_on(rank_); ++i) input.set(i, step.input(rank_, i));
      outputs_.push_back(random() % 2 == 0 ? input : Matrix(step, rank_, random()));
      inputs.push_back(input.view());
      outputs.push_back(outputs_.back().view());
    }
    const std::string& name = step.options.name;
    if (step.call == Call::kAllreduce) {
      handle_ = communicator.allreduce_async(inputs[0], outputs[0], step.options);
    } else if (step.call == Call::kGrouped) {
      handle_ = communicator.grouped_allreduce_async(inputs, outputs, step.options);
    } else if (step.call == Call::kBroadcast) {
      handle_ = communicator.broadcast_async(inputs[0], outputs[0], step.root, name);
    } else {
      handle_ = communicator.allgather_async(inputs[0], name);
    }
  }

  void poll() const { handle_->poll(); }

  void wait_and_check() const {
    handle_->wait();
    if (step_.call == Call::kAllgather) return check_gathered();
    std::vector<Scalar> wanted;
    for (std::size_t i = 0; i < Step::kPeriod; ++i) {
      const bool moved = step_.call == Call::kBroadcast;
      wanted.push_back(moved ? step_.input(step_.root, i) : step_.reduced(ranks_, i));
    }
    for (std::size_t member = 0; member < outputs_.size(); ++member) {
      const bool in_place = outputs_[member].view().data == inputs_[member].view().data;
      for (std::size_t i = 0; i < step_.scalars_on(rank_); ++i) {
        ASSERT_PRED4(agrees, step_.options.op, step_.dtype, outputs_[member].get(i),
                     wanted[i % Step::kPeriod])
            << where(i);
        ASSERT_TRUE(in_place || inputs_[member].get(i) == step_.input(rank_, i)) << where(i);
      }
    }
  }

 private:
  void check_gathered() const {
    const Matrix gathered(handle_->result());
    std::int64_t rows = 0;
    for (int rank = 0; rank < ranks_; ++rank) rows += step_.rows_on(rank);
    ASSERT_EQ(gathered.view().shape, (std::vector{rows, step_.columns}));
    std::size_t at = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      for (std::size_t i = 0; i < step_.scalars_on(rank); ++i) {
        ASSERT_EQ(gathered.get(at++), step_.input(rank, i)) << where(at);
      }
    }
  }

  [[nodiscard]] std::string where(std::size_t index) const {
    return cat("rank ", rank_, ", ", step_.options.name, ", call ", int(step_.call), ", ",
               ringfuse::name_of(step_.dtype), ' ', ringfuse::name_of(step_.options.op), ", at ",
               index);
  }

  const Step& step_;
  int rank_;
  int ranks_;
  std::vector<Matrix> inputs_;
  std::vector<Matrix> outputs_;
  std::optional<Handle> handle_;
};

void run_shuffled(Communicator& communicator, const std::vector<Step>& program) {
  std::mt19937_64 random(communicator.rank());
  std::vector<std::size_t> order(program.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  std::vector<Execution> executions;
  for (const std::size_t index : order) {
    executions.emplace_back(communicator, program[index], random);
    if (random() % 4 == 0) executions[random() % executions.size()].poll();
  }
  std::shuffle(order.begin(), order.end(), random);
  for (const std::size_t index : order) executions[index].wait_and_check();
}

class Collectives : public testing::TestWithParam<Job> {};

TEST_P(Collectives, ShuffledProgramsGiveTheOraclesResults) {
  const int ranks = int(GetParam().hosts.size());
  const auto seed = std::hash<std::string>()(name_of(GetParam()));
  const auto program = make_program(ranks, ranks > 9 ? 16 : 50, ranks > 9 ? 701 : 2003, seed);
  GetParam().run([&](Communicator& communicator) {
    run_shuffled(communicator, program);
    // The same names again, one at a time: the path of equal digests.
    std::mt19937_64 random(communicator.rank());
    for (const Step& step : program) Execution(communicator, step, random).wait_and_check();
  });
}

std::vector<Job> all_jobs() {
  std::vector<Job> jobs{{"aabb"},      {"aabbb"},    {"abab"},       {"abbb"},      {"aabbccdde"},
                        {"abcabcabc"}, {"aaaabbbb"}, forced_ring(2), forced_ring(5)};
  for (const int ranks : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 64}) {
    jobs.push_back(one_host(ranks));
    if (ranks > 1) jobs.push_back(host_each(ranks));
  }
  return jobs;
}

INSTANTIATE_TEST_SUITE_P(, Collectives, testing::ValuesIn(all_jobs()),
                         testing::PrintToStringParamName());

class LongTensors : public testing::TestWithParam<Job> {};

// Longer than a window, and than all the pipeline's lanes together.
TEST_P(LongTensors, StreamThroughInPieces) {
  std::vector<Step> program;
  for (const Call call : {Call::kAllreduce, Call::kBroadcast, Call::kAllgather}) {
    const std::int64_t rows = call == Call::kAllreduce ? 90'001 : 25'001;
    program.push_back({call, DType::kFloat64, rows, 3, 1, {.name = "long", .op = ReduceOp::kSum}});
  }
  program.push_back({Call::kAllreduce, DType::kInt64, 70'001, 3, 0, {.name = "wide average"}});
  GetParam().run([&](Communicator& communicator) { run_shuffled(communicator, program); });
}

INSTANTIATE_TEST_SUITE_P(, LongTensors, testing::ValuesIn(every_route()),
                         testing::PrintToStringParamName());

TEST(Topology, LocalRanksFollowTheHosts) {
  for (const bool ring : {false, true}) {
    Job{"ababb", {.force_ring = ring}}.run([](Communicator& communicator) {
      EXPECT_EQ(communicator.size(), 5);
      EXPECT_EQ(communicator.local_rank(), std::vector({0, 0, 1, 1, 2})[communicator.rank()]);
      EXPECT_EQ(communicator.local_size(), std::vector({2, 3, 2, 3, 3})[communicator.rank()]);
    });
  }
}

}  // namespace
}  // namespace ringfuse::test

// Reduce, gather and scatter.
#include <gmock/gmock.h>

#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using testing::HasSubstr;
using Counts = std::vector<std::int64_t>;

// Sums of these are exact, and the period is a prime, so that a misplaced slice shows.
Scalars rows_of(int rank, std::int64_t first, std::int64_t rows) {
  return generate(2 * rows, [&](std::size_t i) { return Scalar((2 * first + i) % 61 + rank); });
}

class Rooted : public testing::TestWithParam<Job> {};

TEST_P(Rooted, ReduceWritesOnTheRootAlone) {
  GetParam().run([](Communicator& world) {
    const int me = world.rank();
    for (const std::int64_t rows : {0, 3, 20'001}) {
      for (const auto& [op, root] : {std::pair(ReduceOp::kSum, 0), {ReduceOp::kMax, 2}}) {
        std::vector<Scalars> inputs;
        for (int rank = 0; rank < world.size(); ++rank) inputs.push_back(rows_of(rank, 0, rows));
        Table own(DType::kFloat32, rows, 2, inputs[me]);
        Table apart(DType::kFloat32, rows, 2, inputs[me], Layout::kColumnMajor);
        Scalars wanted = reduced(op, inputs);
        world.reduce_async(own.view(), apart.view(), root, {.op = op, .prescale = 2}).wait();
        world.reduce(own.view(), own.view(), root, {.op = op});
        EXPECT_EQ(own.values(), me == root ? wanted : inputs[me]);
        for (Scalar& value : wanted) value *= 2;
        EXPECT_EQ(apart.values(), me == root ? wanted : inputs[me]);
      }
    }
  });
}

TEST_P(Rooted, GatherAndScatterUndoEachOther) {
  GetParam().run([](Communicator& world) {
    const int me = world.rank();
    for (const std::int64_t unit : {1, 3000}) {
      Counts splits;
      for (int rank = 0; rank < world.size(); ++rank) splits.push_back(rank * unit);
      const std::int64_t total = world.size() * (world.size() - 1) / 2 * unit;
      const Scalars mine = rows_of(0, me * (me - 1) / 2 * unit, me * unit);
      Table own(DType::kInt64, me * unit, 2, mine);
      const Handle gathered = world.gather_async(own.view(), 1);
      EXPECT_EQ(values_of(gathered.result()), rows_of(0, 0, me == 1 ? total : 0));
      Table whole(DType::kInt64, me == 2 ? total : 0, 2);
      world.gather_async(own.view(), 2, {}, Destination{whole.view()}).wait();
      EXPECT_EQ(values_of(world.scatter_async(whole.view(), 2, splits).result()), mine);
      Table part(DType::kInt64, me * unit, 2);
      world.scatter_async(me == 2 ? whole.view() : part.view(), 2, splits, {}, part.view()).wait();
      EXPECT_EQ(part.values(), mine);
    }
  });
}

TEST_P(Rooted, RootsThatDifferAreAMismatch) {
  GetParam().run([](Communicator& world) {
    std::vector value{1};
    const int root = world.rank() % 2;
    EXPECT_THAT(message_of<MismatchError>([&] { world.gather_async(view(value), root).wait(); }),
                HasSubstr("gather.noname.0: Mismatched root ranks"));
    EXPECT_THAT(
        message_of<std::invalid_argument>([&] { world.reduce(view(value), view(value), 9); }),
        HasSubstr("invalid root rank 9"));
  });
}

// Only rank 0's splits are even, which it cannot know.
TEST_P(Rooted, AnAlltoallTakesEvenSplitsBesideUnevenOnes) {
  GetParam().run([](Communicator& world) {
    const int me = world.rank();
    Counts splits(world.size(), 1);
    if (me == 1) splits[2] = 2;
    std::vector input(world.size() + (me == 1 ? 1 : 0), me);
    std::vector wanted{0, 1};
    if (me == 2) wanted.push_back(1);
    for (int rank = 2; rank < world.size(); ++rank) wanted.push_back(rank);
    std::vector output(wanted.size(), -1);
    world.alltoall(view(input), splits, {view(output)});
    EXPECT_EQ(output, wanted);
  });
}

INSTANTIATE_TEST_SUITE_P(, Rooted, testing::ValuesIn(every_route()),
                         [](const auto& test) { return name_of(test.param); });

}  // namespace
}  // namespace ringfuse::test

// A rank spoils what it has read from a peer's window or header. No other reader may come later.
#include <gmock/gmock.h>

#include <numeric>

#include "support/job.h"

namespace ringfuse::test {
namespace {

class HandBack : public testing::TestWithParam<Job> {};

TEST_P(HandBack, SpoilsNothingThatIsStillToBeRead) {
  GetParam().run([](Communicator& communicator) {
    const int ranks = communicator.size();
    int wrong_sums = 0;
    for (int step = 0; step < 300; ++step) {
      // In a header, and in windows.
      std::vector<int> values(step % 10 == 0 ? 50'000 : 2000);
      std::iota(values.begin(), values.end(), step);
      std::vector<int> wanted = values;
      for (int& value : wanted) value *= ranks;
      const ReduceOptions sum{.op = ReduceOp::kSum};
      if (step % 3 == 0) {
        communicator.allreduce_async(view(values), view(values), sum).wait();
      } else {
        communicator.allreduce(view(values), view(values), sum);
      }
      wrong_sums += values == wanted ? 0 : 1;
    }
    EXPECT_EQ(wrong_sums, 0);
  });
}

INSTANTIATE_TEST_SUITE_P(, HandBack, testing::Values(one_host(2), Job{"aab"}, Job{"aabb"}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace ringfuse::test

#include <gmock/gmock.h>

#include <cmath>

#include "support/job.h"

namespace ringfuse::test {
namespace {

using testing::HasSubstr;

class Mismatch : public testing::TestWithParam<Job> {
 protected:
  // Rank 1 is the odd one out. `call` gets a tensor that must come through untouched.
  static void expect(const std::string& text,
                     const std::function<void(Communicator&, TensorView, bool odd)>& call) {
    GetParam().run([&](Communicator& communicator) {
      std::vector<float> values(6, 7);
      std::vector<int> bystander{1};
      const Handle innocent = communicator.allreduce_async(
          view(bystander), view(bystander), {.name = "bystander", .op = ReduceOp::kSum});
      EXPECT_THAT(message_of<MismatchError>(
                      [&] { call(communicator, view(values), communicator.rank() == 1); }),
                  HasSubstr(text));
      EXPECT_THAT(values, testing::Each(7));
      innocent.wait();
      EXPECT_EQ(bystander[0], communicator.size());
      EXPECT_EQ(sum_of(communicator, 1, "x"), communicator.size());
    });
  }

  static std::string others() {
    return GetParam().hosts.size() == 3 ? "ranks 0, 2 have " : "ranks 0, 2-4 have ";
  }
};

TEST_P(Mismatch, OfShapesWithEqualCounts) {
  expect(
      "allreduce.x: Mismatched ALLREDUCE tensor shapes: " + others() + "[2, 3]; rank 1 has [3, 2]",
      [](Communicator& communicator, TensorView x, bool odd) {
        x.shape = {odd ? 3 : 2, odd ? 2 : 3};
        communicator.allreduce(x, x, {.name = "x"});
      });
}

TEST_P(Mismatch, OfDtypes) {
  expect("allreduce.noname.0: Mismatched data types: " + others() + "float32; rank 1 has int32",
         [](Communicator& communicator, TensorView x, bool odd) {
           if (odd) x.dtype = DType::kInt32;
           communicator.allreduce(x, x);
         });
}

TEST_P(Mismatch, WithADtypeThatCannotBeReduced) {
  expect("float32; rank 1 has bool", [](Communicator& communicator, TensorView x, bool odd) {
    if (odd) x.dtype = DType::kBool;
    communicator.allreduce(x, x);
  });
}

TEST_P(Mismatch, OfReduceOpsAndScales) {
  expect("Mismatched reduction operation: " + others() +
             "Sum; rank 1 has Max. Mismatched prescale and/or postscale factors: " + others() +
             "prescale 1 and postscale 1; rank 1 has prescale 1 and postscale 0.1.",
         [](Communicator& communicator, const TensorView& x, bool odd) {
           communicator.allreduce(x, x,
                                  {"x", odd ? ReduceOp::kMax : ReduceOp::kSum, 1, odd ? 0.1 : 1});
         });
}

TEST_P(Mismatch, OfRoots) {
  expect("broadcast.x: Mismatched root ranks: " + others() + "root 0; rank 1 has root 99",
         [](Communicator& communicator, const TensorView& x, bool odd) {
           communicator.broadcast(x, x, odd ? 99 : 0, "x");
         });
}

TEST_P(Mismatch, OfGatheredColumns) {
  expect("ALLGATHER tensor shapes: " + others() + "[any, 2]; rank 1 has [any, 3]",
         [](Communicator& communicator, TensorView x, bool odd) {
           x.shape = {odd ? 2 : 3, odd ? 3 : 2};
           communicator.allgather(x);
         });
}

TEST_P(Mismatch, OfGroupSizes) {
  expect("numbers of tensors: " + others() + "1; rank 1 has 0",
         [](Communicator& communicator, const TensorView& x, bool odd) {
           const std::vector group(odd ? 0 : 1, x);
           communicator.grouped_allreduce(group, group);
         });
}

TEST_P(Mismatch, OfOneGroupMember) {
  expect("tensor shapes in tensor 2 of 2: " + others() + "[0]; rank 1 has [0, 1]",
         [](Communicator& communicator, const TensorView& x, bool odd) {
           std::vector group(2, x);
           group[1].shape = {0};
           if (odd) group[1].shape.push_back(1);
           communicator.grouped_allreduce(group, group);
         });
}

TEST_P(Mismatch, OfOpaqueTypes) {
  expect("float32; rank 1 has posit32", [](Communicator& communicator, TensorView x, bool odd) {
    if (odd) x.opaque_type = "posit32";
    communicator.broadcast(x, x, 0);
  });
}

TEST_P(Mismatch, WithARefusedCallLeavesTheRanksInStep) {
  GetParam().run([](Communicator& communicator) {
    for (const std::string name : {"", "x"}) {
      std::vector<int> value{1};
      const bool odd = communicator.rank() == 1;
      const TensorView output = odd ? allocate(DType::kInt8, {1}) : view(value);
      for (int repeat = 0; repeat < 2; ++repeat) {
        const auto call = [&] { communicator.allreduce(view(value), output, {.name = name}); };
        EXPECT_THAT(odd ? message_of<std::invalid_argument>(call) : message_of<MismatchError>(call),
                    HasSubstr("the input is int32[1] but the output is int8[1]"));
      }
      EXPECT_EQ(sum_of(communicator, 10, name), 10 * communicator.size());
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Mismatch, testing::ValuesIn(every_route()),
                         testing::PrintToStringParamName());

std::string refusal(Communicator& communicator, const TensorView& in, const TensorView& out,
                    const ReduceOptions& options = {}) {
  return message_of<std::invalid_argument>([&] { communicator.allreduce(in, out, options); });
}

TEST(BadArguments, MalformedTensorsAreRefusedAtOnce) {
  one_host(2).run([](Communicator& communicator) {
    const TensorView floats = allocate(DType::kFloat32, {4});
    TensorView expanded = floats;
    expanded.strides = {0};
    TensorView opaque = floats;
    opaque.opaque_type = "posit32";
    EXPECT_THAT(refusal(communicator, floats, allocate(DType::kInt8, {4})),
                HasSubstr("the output is int8[4]"));
    EXPECT_THAT(refusal(communicator, floats, expanded), HasSubstr("expanded"));
    EXPECT_THAT(refusal(communicator, floats, floats, {.op = ReduceOp(6)}),
                HasSubstr("unknown reduce op"));
    EXPECT_THAT(refusal(communicator, opaque, opaque), HasSubstr("posit32 cannot be reduced"));
    EXPECT_EQ(sum_of(communicator, 2), 4);
  });
}

TEST(BadArguments, ThatAllRanksShareFailOnAll) {
  one_host(2).run([](Communicator& communicator) {
    std::vector<float> values(4);
    const TensorView floats = view(values);
    const TensorView mask = allocate(DType::kBool, {4});
    const TensorView complex = allocate(DType::kComplex64, {4});
    const Handle bystander = communicator.allreduce_async(floats, floats, {.name = "bystander"});
    EXPECT_THAT(refusal(communicator, mask, mask, {.name = "mask"}),
                HasSubstr("allreduce.mask: bool tensors cannot be reduced"));
    bystander.wait();
    EXPECT_THAT(refusal(communicator, complex, complex, {.op = ReduceOp::kMax}),
                HasSubstr("Sum and Average, not Max"));
    EXPECT_THAT(refusal(communicator, floats, floats, {.prescale = HUGE_VAL}), HasSubstr("finite"));
    EXPECT_THAT(
        message_of<std::invalid_argument>([&] { communicator.broadcast(floats, floats, 2); }),
        HasSubstr("invalid root rank 2"));
    EXPECT_THAT(message_of<Error>([&] { communicator.allgather(allocate(DType::kInt8, {})); }),
                HasSubstr("rank-zero tensor"));
    EXPECT_EQ(sum_of(communicator, 2), 4);
  });
}

}  // namespace
}  // namespace ringfuse::test

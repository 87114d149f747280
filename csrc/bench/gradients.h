#pragma once

#include <string>
#include <vector>

#include "bench/race.h"
#include "ringfuse/communicator.h"

namespace ringfuse::bench {

// Two ways to sum many tensors in place: "fused" submits all and then waits, while "unfused" makes
// one blocking call for each.
inline std::map<std::string, Call> gradient_calls(Communicator& communicator,
                                                  const std::vector<TensorView>& tensors) {
  const auto options = [](std::size_t t) {
    return ReduceOptions{.name = "gradient." + std::to_string(t), .op = ReduceOp::kSum};
  };
  const auto fused = [&communicator, tensors, options] {
    std::vector<Handle> handles;
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      handles.push_back(communicator.allreduce_async(tensors[t], tensors[t], options(t)));
    }
    for (const Handle& handle : handles) handle.wait();
  };
  const auto unfused = [&communicator, tensors, options] {
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      communicator.allreduce(tensors[t], tensors[t], options(t));
    }
  };
  return {{"fused", fused}, {"unfused", unfused}};
}

}  // namespace ringfuse::bench

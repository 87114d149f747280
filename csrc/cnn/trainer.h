#pragma once

#include "cnn/model.h"
#include "ringfuse/communicator.h"

namespace ringfuse::cnn {

struct StepResult {
  double loss;  // This rank's share: the ranks' shares add up to the batch's mean loss.
  double communication_seconds;
  double forward_end, backward_end;  // In seconds of the steady clock.
};

// One step of data-parallel SGD on this rank's share of a batch of `global_batch_size`. Collective.
StepResult train_step(Communicator& communicator, Model& model, Bytes images, Bytes labels,
                      std::size_t global_batch_size, float learning_rate, float momentum);

}  // namespace ringfuse::cnn

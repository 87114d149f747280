#include "cnn/trainer.h"

#include <chrono>

namespace ringfuse::cnn {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

StepResult train_step(Communicator& communicator, Model& model, Bytes images, Bytes labels,
                      std::size_t global_batch_size, float learning_rate, float momentum) {
  StepResult result{};
  const auto communicate = [&](auto work) {
    const double start = now();
    work();
    result.communication_seconds += now() - start;
  };
  {
    const Span span(communicator, "forward");
    model.forward(images);
  }
  result.forward_end = now();
  std::vector<Handle> reductions;
  {
    const Span span(communicator, "backward");
    // The loss is divided by the global batch, so a sum is right even if the shares are uneven.
    result.loss = model.backward(labels, global_batch_size, [&](const Layer& layer) {
      const std::vector gradients{layer.weight.gradient, layer.bias.gradient};
      communicate([&] {
        reductions.push_back(communicator.grouped_allreduce_async(
            gradients, gradients, {.name = layer.name, .op = ReduceOp::kSum, .bucket = true}));
      });
    });
  }
  result.backward_end = now();
  {
    const Span span(communicator, "synchronize");
    for (const Handle& reduction : reductions) communicate([&] { reduction.wait(); });
  }
  const Span span(communicator, "update");
  for (const Layer& layer : model.layers()) model.update(layer, learning_rate, momentum);
  return result;
}

}  // namespace ringfuse::cnn

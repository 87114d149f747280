#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ringfuse/communicator.h"

namespace ringfuse::cnn {

inline constexpr std::int64_t kImageSide = 28;
inline constexpr std::size_t kImageBytes = kImageSide * kImageSide;
inline constexpr std::int64_t kClasses = 10;

using Bytes = std::span<const std::uint8_t>;

// Dense float32, in PyTorch's shapes.
struct Parameter {
  TensorView value;
  TensorView gradient;
  TensorView velocity;
};

struct Layer {
  std::string name;
  Parameter weight;
  Parameter bias;
};

// conv 32x3x3, ReLU, pool, conv 64x3x3, ReLU, pool, dense 1024, ReLU, dense 10. For one thread at a
// time.
class Model {
 public:
  // `threads` is the most that oneDNN may use; 0 leaves that to OpenMP. The gradients lie in the
  // memory of `communicator`, if there is one, where they are reduced with no copy.
  Model(int batch_size, std::uint64_t seed, int threads, Communicator* communicator);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model();

  [[nodiscard]] std::size_t batch_size() const { return batch_size_; }
  [[nodiscard]] const std::vector<Layer>& layers() const { return layers_; }

  // Takes up to a batch of 28x28 images, scales them to [0, 1], and returns their logits.
  std::span<const float> forward(Bytes images);

  // Differentiates the last forward pass's summed cross-entropy, divided by `examples`, and
  // returns that loss. Calls `on_gradients` as each layer's are ready, the last layer first.
  double backward(Bytes labels, std::size_t examples,
                  const std::function<void(const Layer&)>& on_gradients);

  // One step of SGD with momentum, as PyTorch defines it.
  void update(const Layer& layer, float learning_rate, float momentum) const;

 private:
  struct Graph;

  void limit_threads() const;

  std::size_t batch_size_;
  int threads_;
  std::size_t images_seen_ = 0;
  std::vector<Layer> layers_;
  std::unique_ptr<Graph> graph_;
};

}  // namespace ringfuse::cnn

#include "cnn/model.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>

#include "cnn/layers.h"

namespace ringfuse::cnn {
namespace {

// The second pooling drops an odd last row and column, so the image's last two reach no logit.
constexpr std::int64_t kUsedSide = kImageSide - 2;
// oneDNN has quick kernels for a first layer of three channels, but pads a single one to eight. So
// the 3x3 convolution runs as a 1x3 over three copies of the image, each a row further down.
constexpr std::int64_t kCopies = 3;
constexpr std::int64_t kCopyRows = kUsedSide - kCopies + 1;

// Returns the end of what it wrote.
float* write_copies(const std::uint8_t* image, float* to) {
  for (std::int64_t copy = 0; copy < kCopies; ++copy) {
    for (std::int64_t row = copy; row < copy + kCopyRows; ++row) {
      const std::uint8_t* pixels = image + row * kImageSide;
      to = std::transform(pixels, pixels + kUsedSide, to,
                          [](std::uint8_t pixel) { return float(pixel) / 255; });
    }
  }
  return to;
}

std::span<float> elements(const TensorView& tensor) {
  return {static_cast<float*>(tensor.data), tensor.count()};
}

Parameter zeros(const std::vector<std::int64_t>& shape, Communicator* communicator) {
  Parameter parameter;
  for (TensorView* tensor : {&parameter.value, &parameter.gradient, &parameter.velocity}) {
    const bool shared = communicator != nullptr && tensor == &parameter.gradient;
    *tensor = shared ? communicator->allocate(DType::kFloat32, shape)
                     : TensorView::allocate(DType::kFloat32, shape);
    std::fill_n(elements(*tensor).data(), tensor->count(), 0.F);
  }
  return parameter;
}

// He's uniform initialisation. The standard fixes the generator's output, but not a distribution's.
Layer make_layer(std::string name, const std::vector<std::int64_t>& shape, std::mt19937_64& random,
                 Communicator* communicator) {
  Layer layer{std::move(name), zeros(shape, communicator), zeros({shape[0]}, communicator)};
  const double bound = std::sqrt(6.0 * double(shape[0]) / double(layer.weight.value.count()));
  for (float& weight : elements(layer.weight.value)) {
    weight = float((double(random() >> 11) * 0x1p-52 - 1) * bound);
  }
  return layer;
}

// Writes the gradient of one example's cross-entropy times `weight`, and returns that product.
double cross_entropy(const float* logits, int label, double weight, float* gradient) {
  const float top = *std::max_element(logits, logits + kClasses);
  double total = 0;
  for (int c = 0; c < kClasses; ++c) total += gradient[c] = std::exp(logits[c] - top);
  for (int c = 0; c < kClasses; ++c) {
    const double error = gradient[c] / total - (c == label ? 1 : 0);
    // Far below rounding, and the subnormals that it would breed are slow.
    gradient[c] = std::abs(error) < 1e-20 ? 0.F : float(error * weight);
  }
  return (std::log(total) - (logits[label] - top)) * weight;
}

}  // namespace

struct Model::Graph {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  dnnl::memory images;
  dnnl::memory logits;
  dnnl::memory logits_gradient;
  Program forward;
  std::vector<Program> backward;  // By layer.
};

Model::Model(int batch_size, std::uint64_t seed, int threads, Communicator* communicator)
    : batch_size_(std::size_t(batch_size)), threads_(threads), graph_(std::make_unique<Graph>()) {
  if (batch_size < 1) throw std::invalid_argument("the batch size must be at least 1");
  limit_threads();
  std::mt19937_64 random(seed);
  layers_.push_back(make_layer("conv1", {32, 1, 3, 3}, random, communicator));
  layers_.push_back(make_layer("conv2", {64, 32, 3, 3}, random, communicator));
  layers_.push_back(make_layer("dense1", {1024, 1600}, random, communicator));
  layers_.push_back(make_layer("dense2", {kClasses, 1024}, random, communicator));

  Graph& graph = *graph_;
  graph.images = {plain({batch_size, kCopies, kCopyRows, kUsedSide}), graph.engine};
  std::vector<Built> built;
  built.push_back(add_convolution_block(graph.forward, graph.images,
                                        with_kernel_shape(layers_[0], {32, kCopies, 1, 3})));
  built.push_back(add_convolution_block(graph.forward, built.back().output, layers_[1]));
  built.push_back(add_dense(graph.forward, built.back().output, layers_[2], true));
  built.push_back(add_dense(graph.forward, built.back().output, layers_[3], false));
  graph.logits = built.back().output;
  graph.logits_gradient = {graph.logits.get_desc(), graph.engine};

  graph.backward.resize(built.size());
  dnnl::memory gradient = graph.logits_gradient;
  for (std::size_t i = built.size(); i-- > 0;) {
    gradient = built[i].backward(graph.backward[i], gradient, i > 0);
  }
}

Model::~Model() = default;

// OpenMP keeps this setting for each calling thread.
void Model::limit_threads() const {
  if (threads_ > 0) omp_set_num_threads(threads_);
}

std::span<const float> Model::forward(Bytes images) {
  const std::size_t count = images.size() / kImageBytes;
  if (count > batch_size_ || images.size() % kImageBytes != 0) {
    throw std::invalid_argument("the model takes up to " + std::to_string(batch_size_) +
                                " images of 28x28 at a time");
  }
  limit_threads();
  float* input = floats(graph_->images);
  for (std::size_t image = 0; image < count; ++image) {
    input = write_copies(&images[image * kImageBytes], input);
  }
  std::fill_n(input, (batch_size_ - count) * kCopies * kCopyRows * kUsedSide, 0.F);
  graph_->forward.run(graph_->stream);
  images_seen_ = count;
  return {floats(graph_->logits), count * kClasses};
}

double Model::backward(Bytes labels, std::size_t examples,
                       const std::function<void(const Layer&)>& on_gradients) {
  if (labels.size() != images_seen_ ||
      std::any_of(labels.begin(), labels.end(), [](int label) { return label >= kClasses; })) {
    throw std::invalid_argument("each image needs one label from 0 to 9");
  }
  float* gradient = floats(graph_->logits_gradient);
  std::fill_n(gradient, batch_size_ * kClasses, 0.F);
  double loss = 0;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    loss += cross_entropy(floats(graph_->logits) + i * kClasses, labels[i], 1 / double(examples),
                          gradient + i * kClasses);
  }
  for (std::size_t i = layers_.size(); i-- > 0;) {
    graph_->backward[i].run(graph_->stream);
    on_gradients(layers_[i]);
  }
  return loss;
}

void Model::update(const Layer& layer, float learning_rate, float momentum) const {
  limit_threads();
  for (const Parameter* parameter : {&layer.weight, &layer.bias}) {
    float* value = elements(parameter->value).data();
    float* velocity = elements(parameter->velocity).data();
    const float* gradient = elements(parameter->gradient).data();
    const std::size_t count = parameter->value.count();
#pragma omp parallel for simd if (parallel : count > 100'000)
    for (std::size_t i = 0; i < count; ++i) {
      const float next = momentum * velocity[i] + gradient[i];
      // A dead unit's velocity would decay into the subnormals, which are slow, and stay there.
      velocity[i] = std::abs(next) < 1e-30F ? 0.F : next;
      value[i] -= learning_rate * velocity[i];
    }
  }
}

}  // namespace ringfuse::cnn

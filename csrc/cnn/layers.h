#pragma once

#include <functional>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cnn/model.h"

namespace ringfuse::cnn {

// Primitives with their arguments bound, to be run in order again and again.
class Program {
 public:
  using Arguments = std::unordered_map<int, dnnl::memory>;
  using Step = std::function<void(dnnl::stream&)>;

  // Memory that lasts as long as this program, in huge pages if it is large.
  dnnl::memory allocate(const dnnl::memory::desc& layout, const dnnl::engine& engine);

  void add(Step step) { steps_.push_back(std::move(step)); }
  void add(dnnl::primitive primitive, Arguments arguments);
  void add_copy(const dnnl::memory& from, const dnnl::memory& to);
  // `source` itself if it has that layout, or else a copy that this program keeps up to date.
  dnnl::memory in_layout(const dnnl::memory& source, const dnnl::memory::desc& layout);

  void run(dnnl::stream& stream) const;

 private:
  std::vector<Step> steps_;
  std::vector<TensorView> buffers_;
};

// A layer that has been added to the forward program.
struct Built {
  dnnl::memory output;
  // Adds the backward pass, from the output's gradient, which it may overwrite. Returns the
  // input's gradient if that is wanted.
  std::function<dnnl::memory(Program&, const dnnl::memory& gradient, bool wants_input)> backward;
};

// A 3x3 convolution, ReLU and 2x2 max pooling, in whichever blocked layouts oneDNN likes best.
Built add_convolution_block(Program& forward, const dnnl::memory& input, const Layer& layer);
Built add_dense(Program& forward, const dnnl::memory& input, const Layer& layer, bool relu);

// The same parameters, with their bytes read as another shape.
Layer with_kernel_shape(Layer layer, const dnnl::memory::dims& shape);

dnnl::memory::desc plain(const dnnl::memory::dims& shape);

inline float* floats(const dnnl::memory& tensor) {
  return static_cast<float*>(tensor.get_data_handle());
}

}  // namespace ringfuse::cnn

#include "cnn/layers.h"

#include "cnn/onednn_compat.h"
#include "cnn/unpool.h"

namespace ringfuse::cnn {
namespace {

using dnnl::memory;

constexpr auto kFloat = memory::data_type::f32;

memory::desc any(const memory::dims& shape) { return {shape, kFloat, memory::format_tag::any}; }

// Parameters stay in the plain layout, so that ranks with different CPUs agree on it.
memory wrap(const TensorView& tensor, const dnnl::engine& engine) {
  return {plain(tensor.shape), engine, tensor.data};
}

dnnl::primitive_attr with_relu() {
  dnnl::post_ops operations;
  append_relu(operations);
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(operations);
  return attributes;
}

// Zeroes the gradient wherever the ReLU's `output` is zero.
memory add_relu_backward(Program& backward, const memory& output, const memory& gradient) {
  constexpr auto kRelu = dnnl::algorithm::eltwise_relu_use_dst_for_bwd;
  const memory::desc layout = output.get_desc();
  memory masked = backward.in_layout(gradient, layout);
  backward.add(dnnl::eltwise_backward(describe_relu_backward(
                   describe_relu(output.get_engine(), kRelu, layout), kRelu, layout)),
               {{DNNL_ARG_DST, output}, {DNNL_ARG_DIFF_DST, masked}, {DNNL_ARG_DIFF_SRC, masked}});
  return masked;
}

// Convolutions and dense layers take the same arguments, so each of their three passes is added
// by one function.
template <class Primitive>
memory add_forward(Program& program, const typename Primitive::primitive_desc& description,
                   const memory& input, const Layer& layer) {
  const dnnl::engine engine = input.get_engine();
  memory output = program.allocate(description.dst_desc(), engine);
  program.add(Primitive(description),
              {{DNNL_ARG_SRC, program.in_layout(input, description.src_desc())},
               {DNNL_ARG_WEIGHTS,
                program.in_layout(wrap(layer.weight.value, engine), description.weights_desc())},
               {DNNL_ARG_BIAS, wrap(layer.bias.value, engine)},
               {DNNL_ARG_DST, output}});
  return output;
}

template <class Primitive>
void add_weights_gradient(Program& program, const typename Primitive::primitive_desc& description,
                          const memory& input, const memory& gradient, const Layer& layer) {
  const dnnl::engine engine = input.get_engine();
  const memory result = wrap(layer.weight.gradient, engine);
  const bool direct = description.diff_weights_desc() == result.get_desc();
  const memory blocked =
      direct ? result : program.allocate(description.diff_weights_desc(), engine);
  program.add(Primitive(description),
              {{DNNL_ARG_SRC, program.in_layout(input, description.src_desc())},
               {DNNL_ARG_DIFF_DST, program.in_layout(gradient, description.diff_dst_desc())},
               {DNNL_ARG_DIFF_WEIGHTS, blocked},
               {DNNL_ARG_DIFF_BIAS, wrap(layer.bias.gradient, engine)}});
  if (!direct) program.add_copy(blocked, result);
}

template <class Primitive>
memory add_input_gradient(Program& program, const typename Primitive::primitive_desc& description,
                          const memory& gradient, const Layer& layer) {
  const dnnl::engine engine = gradient.get_engine();
  memory result = program.allocate(description.diff_src_desc(), engine);
  program.add(Primitive(description),
              {{DNNL_ARG_DIFF_DST, program.in_layout(gradient, description.diff_dst_desc())},
               {DNNL_ARG_WEIGHTS,
                program.in_layout(wrap(layer.weight.value, engine), description.weights_desc())},
               {DNNL_ARG_DIFF_SRC, result}});
  return result;
}

Built add_convolution(Program& forward, const memory& input, const Layer& layer) {
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const memory::dims stride{1, 1};
  const memory::dims padding{0, 0};
  const memory::dims in = shape_of(input);
  const memory::dims& kernel = layer.weight.value.shape;
  const memory::desc source = any(in);
  const memory::desc weights = any(kernel);
  const memory::desc bias = plain(layer.bias.value.shape);
  const memory::desc target = any({in[0], kernel[0], in[2] - kernel[2] + 1, in[3] - kernel[3] + 1});
  const auto description = describe_forward<dnnl::convolution_forward>(
      input.get_engine(), with_relu(), kTraining, kDirect, source, weights, bias, target, stride,
      padding, padding);
  return {add_forward<dnnl::convolution_forward>(forward, description, input, layer),
          [=](Program& backward, const memory& gradient, bool wants_input) {
            using Weights = dnnl::convolution_backward_weights;
            using Data = dnnl::convolution_backward_data;
            add_weights_gradient<Weights>(
                backward,
                describe_backward<Weights>(description, kDirect, source, weights, bias, target,
                                           stride, padding, padding),
                input, gradient, layer);
            if (!wants_input) return memory();
            return add_input_gradient<Data>(
                backward,
                describe_backward<Data>(description, kDirect, source, weights, target, stride,
                                        padding, padding),
                gradient, layer);
          }};
}

struct Blocking {
  memory::format_tag tag;
  std::int64_t block;
};

// The activations' own layout if `relu_pool_backward` knows it, or else nhwc.
Blocking blocking_of(const memory& activations) {
  const memory::dims shape = shape_of(activations);
  for (const Blocking blocking :
       {Blocking{memory::format_tag::nChw8c, 8}, Blocking{memory::format_tag::nChw16c, 16}}) {
    if (activations.get_desc() == memory::desc(shape, kFloat, blocking.tag)) return blocking;
  }
  return {memory::format_tag::nhwc, shape[1]};
}

// Pools a ReLU's output. The backward pass goes through both.
Built add_pooling(Program& forward, const memory& activations) {
  const memory::dims two{2, 2};
  const memory::dims none{0, 0};
  const dnnl::engine engine = activations.get_engine();
  const memory::dims in = shape_of(activations);
  const Blocking blocking = blocking_of(activations);
  const memory input = forward.in_layout(activations, {in, kFloat, blocking.tag});
  const memory output =
      forward.allocate({{in[0], in[1], in[2] / 2, in[3] / 2}, kFloat, blocking.tag}, engine);
  forward.add(PoolingForward(describe_forward<PoolingForward>(
                  engine, {}, dnnl::prop_kind::forward_inference, dnnl::algorithm::pooling_max,
                  input.get_desc(), output.get_desc(), two, two, none, none, none)),
              {{DNNL_ARG_SRC, input}, {DNNL_ARG_DST, output}});
  return {output, [=](Program& backward, const memory& incoming, bool /*wants_input*/) {
            const memory gradient = backward.in_layout(incoming, output.get_desc());
            memory result = backward.allocate(input.get_desc(), engine);
            const Planes shape{in[0] * in[1] / blocking.block, in[2], in[3], blocking.block};
            backward.add([=](dnnl::stream& stream) {
              stream.wait();
              relu_pool_backward(shape, floats(input), floats(gradient), floats(result));
            });
            return result;
          }};
}

}  // namespace

memory::desc plain(const memory::dims& shape) {
  memory::dims strides(shape.size(), 1);
  for (std::size_t d = shape.size() - 1; d > 0; --d) strides[d - 1] = strides[d] * shape[d];
  return {shape, kFloat, strides};
}

Layer with_kernel_shape(Layer layer, const memory::dims& shape) {
  layer.weight.value.shape = layer.weight.gradient.shape = shape;
  return layer;
}

memory Program::allocate(const memory::desc& layout, const dnnl::engine& engine) {
  const auto bytes = std::int64_t(layout.get_size());
  return {layout, engine, buffers_.emplace_back(TensorView::allocate(DType::kUInt8, {bytes})).data};
}

void Program::add(dnnl::primitive primitive, Arguments arguments) {
  add([primitive = std::move(primitive), arguments = std::move(arguments)](dnnl::stream& stream) {
    primitive.execute(stream, arguments);
  });
}

void Program::add_copy(const memory& from, const memory& to) {
  add(dnnl::reorder(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
}

memory Program::in_layout(const memory& source, const memory::desc& layout) {
  if (source.get_desc() == layout) return source;
  memory copy = allocate(layout, source.get_engine());
  add_copy(source, copy);
  return copy;
}

void Program::run(dnnl::stream& stream) const {
  for (const Step& step : steps_) step(stream);
  stream.wait();
}

Built add_convolution_block(Program& forward, const memory& input, const Layer& layer) {
  const Built convolution = add_convolution(forward, input, layer);
  const Built pooling = add_pooling(forward, convolution.output);
  return {pooling.output, [=](Program& backward, const memory& gradient, bool wants_input) {
            return convolution.backward(backward, pooling.backward(backward, gradient, true),
                                        wants_input);
          }};
}

Built add_dense(Program& forward, const memory& blocked_input, const Layer& layer, bool relu) {
  const memory::dims in = shape_of(blocked_input);
  const memory input = forward.in_layout(blocked_input, plain(in));
  // The same bytes with the input's own dimensions. Naming the plain layout spares the largest
  // tensor of the model two reorders a step.
  memory::dims kernel = in;
  kernel[0] = layer.weight.value.shape[0];
  const Layer shaped = with_kernel_shape(layer, kernel);
  const memory::desc source = input.get_desc();
  const memory::desc weights = plain(kernel);
  const memory::desc bias = plain({kernel[0]});
  const memory::desc target = plain({in[0], kernel[0]});
  const auto description = describe_forward<dnnl::inner_product_forward>(
      input.get_engine(), relu ? with_relu() : dnnl::primitive_attr(), kTraining, source, weights,
      bias, target);
  const memory output =
      add_forward<dnnl::inner_product_forward>(forward, description, input, shaped);
  return {output, [=](Program& backward, const memory& incoming, bool /*wants_input*/) {
            using Weights = dnnl::inner_product_backward_weights;
            using Data = dnnl::inner_product_backward_data;
            const memory gradient = relu ? add_relu_backward(backward, output, incoming) : incoming;
            add_weights_gradient<Weights>(
                backward, describe_backward<Weights>(description, source, weights, bias, target),
                input, gradient, shaped);
            return add_input_gradient<Data>(
                backward, describe_backward<Data>(description, source, weights, target), gradient,
                shaped);
          }};
}

}  // namespace ringfuse::cnn

#pragma once

#include <oneapi/dnnl/dnnl.hpp>

// The model is written to oneDNN 3. This is all that 2.6 needs besides.
namespace ringfuse::cnn {

inline constexpr auto kTraining = dnnl::prop_kind::forward_training;

#if DNNL_VERSION_MAJOR >= 3

using PoolingForward = dnnl::pooling_forward;

inline dnnl::memory::dims shape_of(const dnnl::memory& tensor) {
  return tensor.get_desc().get_dims();
}

template <class Primitive, class... Args>
auto describe_forward(const dnnl::engine& engine, const dnnl::primitive_attr& attributes,
                      const Args&... args) {
  return typename Primitive::primitive_desc(engine, args..., attributes);
}

template <class Primitive, class Forward, class... Args>
auto describe_backward(const Forward& forward, const Args&... args) {
  return typename Primitive::primitive_desc(forward.get_engine(), args..., forward);
}

template <class Forward>
auto describe_relu_backward(const Forward& forward, dnnl::algorithm relu,
                            const dnnl::memory::desc& data) {
  return describe_backward<dnnl::eltwise_backward>(forward, relu, data, data, data, 0.F, 0.F);
}

inline auto describe_relu(const dnnl::engine& engine, dnnl::algorithm relu,
                          const dnnl::memory::desc& data) {
  return describe_forward<dnnl::eltwise_forward>(engine, {}, kTraining, relu, data, data, 0.F, 0.F);
}

inline void append_relu(dnnl::post_ops& operations) {
  operations.append_eltwise(dnnl::algorithm::eltwise_relu, 0.F, 0.F);
}

#else

using PoolingForward = dnnl::pooling_v2_forward;

inline dnnl::memory::dims shape_of(const dnnl::memory& tensor) { return tensor.get_desc().dims(); }

template <class Primitive, class... Args>
auto describe_forward(const dnnl::engine& engine, const dnnl::primitive_attr& attributes,
                      const Args&... args) {
  const typename Primitive::desc operation(args...);
  return typename Primitive::primitive_desc(operation, attributes, engine);
}

template <class Primitive, class Forward, class... Args>
auto describe_backward(const Forward& forward, const Args&... args) {
  const typename Primitive::desc operation(args...);
  return typename Primitive::primitive_desc(operation, forward.get_engine(), forward);
}

template <class Forward>
auto describe_relu_backward(const Forward& forward, dnnl::algorithm relu,
                            const dnnl::memory::desc& data) {
  return describe_backward<dnnl::eltwise_backward>(forward, relu, data, data, 0.F, 0.F);
}

inline auto describe_relu(const dnnl::engine& engine, dnnl::algorithm relu,
                          const dnnl::memory::desc& data) {
  return describe_forward<dnnl::eltwise_forward>(engine, {}, kTraining, relu, data, 0.F, 0.F);
}

inline void append_relu(dnnl::post_ops& operations) {
  operations.append_eltwise(1.F, dnnl::algorithm::eltwise_relu, 0.F, 0.F);
}

#endif

}  // namespace ringfuse::cnn

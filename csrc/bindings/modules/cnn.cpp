#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "bindings/arrays/numpy_view.h"
#include "bindings/gil.h"
#include "cnn/trainer.h"

namespace ringfuse::bindings {
namespace {

namespace py = pybind11;
using cnn::Model;
using ByteArray = py::array_t<std::uint8_t, py::array::c_style>;

cnn::Bytes bytes_in(const ByteArray& array) { return {array.data(), std::size_t(array.size())}; }

py::dict views_of(const Model& model, TensorView cnn::Parameter::*field) {
  py::dict views;
  for (const cnn::Layer& layer : model.layers()) {
    views[py::str(layer.name + ".weight")] =
        numpy_view(layer.weight.*field, py::dtype::of<float>());
    views[py::str(layer.name + ".bias")] = numpy_view(layer.bias.*field, py::dtype::of<float>());
  }
  return views;
}

py::array_t<float> forward(Model& model, const ByteArray& images) {
  const std::span logits = without_gil([&] { return model.forward(bytes_in(images)); });
  return py::array_t<float>({py::ssize_t(logits.size()) / cnn::kClasses, cnn::kClasses},
                            logits.data());
}

double compute_gradients(Model& model, const ByteArray& images, const ByteArray& labels) {
  return without_gil([&] {
    model.forward(bytes_in(images));
    return model.backward(bytes_in(labels), bytes_in(labels).size(), [](const cnn::Layer&) {});
  });
}

py::tuple train_step(Model& model, Communicator& communicator, const ByteArray& images,
                     const ByteArray& labels, std::size_t global_batch_size, float learning_rate,
                     float momentum) {
  const cnn::StepResult result = without_gil([&] {
    return cnn::train_step(communicator, model, bytes_in(images), bytes_in(labels),
                           global_batch_size, learning_rate, momentum);
  });
  return py::make_tuple(result.loss, result.communication_seconds, result.forward_end,
                        result.backward_end);
}

}  // namespace

PYBIND11_MODULE(_cnn, module) {
  py::module_::import("ringfuse._core");  // For `Communicator` and the errors.
  py::class_<Model>(module, "Model")
      .def(py::init<int, std::uint64_t, int, Communicator*>())
      .def("parameters", [](const Model& self) { return views_of(self, &cnn::Parameter::value); })
      .def("gradients", [](const Model& self) { return views_of(self, &cnn::Parameter::gradient); })
      .def("forward", &forward)
      .def("compute_gradients", &compute_gradients)
      .def("train_step", &train_step);
}

}  // namespace ringfuse::bindings

#include "bindings/operands.h"

#include "bindings/arrays/arrays.h"

namespace ringfuse::bindings {

Communicator& communicator_in(py::handle object) {
  static const auto* const type = py::detail::get_type_info(typeid(Communicator));
  py::detail::type_caster_generic caster(type);
  if (!caster.load(object, false)) throw py::type_error("expected a Communicator");
  return *static_cast<Communicator*>(caster.value);
}

void add_memory(std::vector<Pin>& memories, const TensorView& view) {
  if (const py::handle memory = memory_of(view); !memory.is_none())
    memories.push_back({py::reinterpret_borrow<py::object>(memory)});
}

void Operands::note(py::handle array, const TensorView& view) {
  placement_.add(array, view);
  add_memory(memories_, view);
}

const TensorView& Operands::add_input(py::handle source, bool writable) {
  note(source, inputs.emplace_back(import_array(source, writable)));
  return inputs.back();
}

std::optional<TensorView> Operands::add_output(py::handle target) {
  if (target.is_none()) return std::nullopt;
  TensorView view = import_array(target, true);
  add_memory(memories_, view);
  return view;
}

py::object Operands::add(py::handle source, py::handle target) {
  const bool in_place = target.ptr() == Py_True;
  const TensorView& input = add_input(source, in_place);
  if (std::optional<TensorView> output = in_place ? input : add_output(target)) {
    outputs.push_back(*std::move(output));
    return py::none();
  }
  std::vector<std::int64_t> shape = input.shape;
  if (scatters_ && !shape.empty()) shape[0] = communicator_.share_of(shape[0]);
  outputs.push_back(communicator_.allocate_like(input, std::move(shape)));
  outputs.back().opaque_type = input.opaque_type;
  return py::cast(outputs.back(), py::return_value_policy::copy);
}

}  // namespace ringfuse::bindings

#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "bindings/gil.h"
#include "bindings/interpreter.h"
#include "bindings/pending.h"
#include "bindings/refusals.h"

namespace ringfuse::bindings {

// As `cast`, which would look the type up by its name on every call.
Communicator& communicator_in(py::handle object);

void add_memory(std::vector<Pin>& memories, const TensorView& view);

inline CallSite site_unless(bool is_named) { return is_named ? CallSite() : CallSite::current(); }

template <class Run>
void run_blocking(bool is_named, Run run) {
  naming_call_site([=] { return site_unless(is_named); }, [&] { without_gil(run); });
}

// The tensors of one call.
class Operands {
 public:
  Operands(Communicator& communicator, const std::string& name, bool scatters = false)
      : communicator_(communicator), is_named_(!name.empty()), scatters_(scatters) {}

  const TensorView& add_input(py::handle source, bool writable = false);
  // `target` is the output, True for the source itself, or None to have one allocated. Returns
  // the `Result` in that last case, and otherwise None.
  py::object add(py::handle source, py::handle target);
  // Nothing for None.
  std::optional<TensorView> add_output(py::handle target);
  // For an array that the caller has imported.
  void note(py::handle array, const TensorView& view);

  // Runs the blocking or the asynchronous form of a collective. Gives None or the handle.
  template <class Blocking, class Async>
  py::object launch(bool blocking, Blocking run, Async submit) {
    return then_release([&]() -> py::object {
      if (!blocking) return py::cast(start(submit));
      note_submission();
      if (placement_.blocks_host()) {
        Pending{submit(), placement_, {}, site_unless(is_named_)}.wait();
      } else {
        run_blocking(is_named_, run);
      }
      return py::none();
    });
  }

  template <class Async>
  py::object launch(bool blocking, Async submit) {
    return launch(
        blocking, [&] { submit().wait(); }, submit);
  }

  template <class Async>
  Pending start(Async submit) {
    note_submission();
    return {submit(), placement_, std::move(memories_), site_unless(is_named_)};
  }

  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;

 private:
  Communicator& communicator_;
  bool is_named_;
  bool scatters_;
  Placement placement_;
  std::vector<Pin> memories_;
};

}  // namespace ringfuse::bindings

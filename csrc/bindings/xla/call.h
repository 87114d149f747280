#pragma once

#include <string_view>
#include <vector>

#include "bindings/xla/ffi_abi.h"
#include "ringfuse/communicator.h"

namespace ringfuse::xla {

// One collective in an XLA program, as python/ringfuse/jax/_primitive.py lowers it. Its last
// argument and its last result are tokens.
class Call {
 public:
  Call(const CallFrame& frame, int gpu, Stream stream);

  [[nodiscard]] std::int64_t process_set() const { return number<std::int64_t>("process_set"); }
  // On a GPU it returns once the work is launched.
  void run(Communicator& communicator) const;

 private:
  [[nodiscard]] const void* attribute(std::string_view name) const;
  [[nodiscard]] std::string_view text(std::string_view name) const;
  template <class Number>
  [[nodiscard]] Number number(std::string_view name) const {
    return *static_cast<const Number*>(static_cast<const Scalar*>(attribute(name))->value);
  }
  [[nodiscard]] ReduceOptions options() const;

  const Attributes& attributes_;
  std::vector<TensorView> inputs_;
  std::vector<TensorView> outputs_;
};

}  // namespace ringfuse::xla

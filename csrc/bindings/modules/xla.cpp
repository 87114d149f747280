// The handlers that XLA calls for `ringfuse.jax`'s collectives. They run without the GIL.
#include <pybind11/pybind11.h>

#include <map>
#include <mutex>
#include <utility>

#include "bindings/xla/call.h"

namespace ringfuse::bindings {
namespace {

namespace py = pybind11;
using Held = std::shared_ptr<Communicator>;

// By the key of their process set. A compiled program holds the key, so it outlives a `shutdown`.
class Communicators {
 public:
  static Communicators& all() {
    static auto* const communicators = new Communicators;  // XLA's threads may outlive statics.
    return *communicators;
  }

  // Returns the old one, for the caller to drop outside the lock.
  Held exchange(std::int64_t process_set, Held communicator) {
    const std::lock_guard lock(mutex_);
    return std::exchange(by_key_[process_set], std::move(communicator));
  }

  Held at(std::int64_t process_set) {
    const std::lock_guard lock(mutex_);
    if (const Held& found = by_key_[process_set]) return found;
    throw ShutdownError(process_set == 0 ? "Ringfuse has been shut down; call init() first"
                                         : "its process set has been removed");
  }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, Held> by_key_;
};

// None gives null.
Held hold(const py::object& communicator) {
  if (communicator.is_none()) return nullptr;
  return {communicator.cast<Communicator*>(), [owner = communicator.inc_ref()](Communicator*) {
            const py::gil_scoped_acquire gil;
            owner.dec_ref();
          }};
}

// XLA runs a small program on the calling thread, where a signal's handler can end the wait.
void raise_later(const py::error_already_set& interruption) {
  const auto raise = [](void* held) {
    std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(held))->restore();
    return -1;
  };
  auto held = std::make_unique<py::error_already_set>(interruption);
  if (Py_AddPendingCall(raise, held.get()) == 0) std::ignore = held.release();
}

void run(const xla::Call& call) {
  const Held communicator = Communicators::all().at(call.process_set());
  try {
    call.run(*communicator);
  } catch (const py::error_already_set& interruption) {
    communicator->shutdown();  // Or the operation would go on, in memory that XLA frees.
    raise_later(interruption);
    throw ShutdownError("a signal interrupted the collective");
  }
}

xla::Error* error_for(const xla::CallFrame& frame, xla::ErrorCode code, const char* message) {
  xla::ErrorArguments arguments{{sizeof arguments, nullptr}, message, code};
  return frame.api->create_error(&arguments);
}

// XLA asks once, at registration.
bool answer_for_metadata(const xla::CallFrame& frame) {
  xla::Extension* extension = frame.head.extensions;
  if (extension == nullptr || extension->type != xla::ExtensionType::kMetadata) return false;
  xla::Metadata& metadata = *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata;
  metadata.version = {{sizeof metadata.version, nullptr}, xla::kMajorVersion, xla::kMinorVersion};
  metadata.traits = 0;  // So no CUDA graph records the call.
  return true;
}

template <bool kOnGpu>
xla::Error* handle(xla::CallFrame* frame) {
  if (answer_for_metadata(*frame)) return nullptr;
  xla::StreamArguments stream{{sizeof stream, nullptr}, frame->context, nullptr};
  xla::DeviceArguments device{{sizeof device, nullptr}, frame->context, kHost};
  if constexpr (kOnGpu) {
    if (xla::Error* error = frame->api->get_stream(&stream)) return error;
    if (xla::Error* error = frame->api->get_device(&device)) return error;
  }
  try {
    run(xla::Call(*frame, device.ordinal, stream.stream));
    return nullptr;
  } catch (const ShutdownError& error) {
    return error_for(*frame, xla::ErrorCode::kAborted, error.what());
  } catch (const std::invalid_argument& error) {
    return error_for(*frame, xla::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return error_for(*frame, xla::ErrorCode::kFailedPrecondition, error.what());
  }
}

}  // namespace

PYBIND11_MODULE(_xla, module) {
  py::module_::import("ringfuse._core");  // For `Communicator`.
  module.attr("on_cpu") = py::capsule(reinterpret_cast<void*>(&handle<false>));
  module.attr("on_gpu") = py::capsule(reinterpret_cast<void*>(&handle<true>));
  module.def("set_communicator", [](std::int64_t process_set, const py::object& communicator) {
    Communicators::all().exchange(process_set, hold(communicator));
  });
}

}  // namespace ringfuse::bindings

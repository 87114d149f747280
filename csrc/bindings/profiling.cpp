#include "bindings/profiling.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "api/communicator_factory.h"
#include "bindings/gil.h"
#include "tracing/phase_timer.h"

namespace ringfuse::bindings {
namespace {

namespace py = pybind11;
using Seconds = std::chrono::duration<double>;

// Python's `time.monotonic` reads the steady clock too.
double monotonic(TimePoint time) { return Seconds(time.time_since_epoch()).count(); }

Phase phase_of(int number) { return Phase(std::clamp(number, 0, int(Phase::kOther))); }

py::list spans_of(PhaseTimer& phase_timer) {
  py::list spans;
  for (const TimedSpan& span : phase_timer.take_spans()) {
    spans.append(py::make_tuple(int(span.phase), monotonic(span.begin), monotonic(span.end),
                                span.collective, py::bytes(span.tensor), span.tensors, span.bytes));
  }
  return spans;
}

// For each of this process's threads, the seconds that it has run and has queued for a core. Here,
// since Python would take the GIL from training for each of hundreds of files.
std::map<std::string, std::pair<double, double>> thread_times() {
  std::map<std::string, std::pair<double, double>> times;
  std::error_code ignored;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    std::uint64_t running = 0;
    std::uint64_t queued = 0;
    if (std::ifstream(task.path() / "schedstat") >> running >> queued) {
      times[task.path().filename()] = {1e-9 * double(running), 1e-9 * double(queued)};
    }
  }
  return times;
}

}  // namespace

void bind_profiling(py::module_& module) {
  module.def("thread_times", [] { return without_gil(thread_times); });
  py::class_<PhaseTimer, std::shared_ptr<PhaseTimer>>(module, "PhaseTimer")
      .def(py::init())
      .def("attach", [](const std::shared_ptr<PhaseTimer>& self,
                        Communicator& to) { CommunicatorFactory::attach(to, self); })
      .def("enter", [](PhaseTimer& self, int phase) { return self.enter(phase_of(phase)); })
      .def("record",
           [](PhaseTimer& self, int phase, double end) {
             const TimePoint time(std::chrono::duration_cast<Duration>(Seconds(end)));
             self.record(phase_of(phase), std::min(time, Clock::now()));
           })
      .def("finish", &PhaseTimer::finish)
      .def("stop", &PhaseTimer::stop)
      .def("keep_spans", &PhaseTimer::keep_spans)
      .def("take_spans", &spans_of)
      .def("take_steps", [](PhaseTimer& self) {
        const std::vector<StepTimes> steps = self.take_steps();
        return py::bytes(reinterpret_cast<const char*>(steps.data()),
                         steps.size() * sizeof(StepTimes));
      });
}

}  // namespace ringfuse::bindings

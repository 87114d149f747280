// Races Ringfuse against whichever MPI this is compiled with, and prints a line of JSON a race.
// Usage: beside_mpi tcp|mpi RACE:BYTES...
// The first word says what carries Ringfuse's messages between hosts. Only Open MPI can.
#include <mpi.h>

#include <cmath>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "bench/race.h"
#include "benchmarks/native/bare_loops.h"
#include "ringfuse/ringfuse.h"
#ifdef WITH_ONECCL
#include "benchmarks/native/oneccl.h"
#endif

namespace ringfuse::bench {
namespace {

using Contestants = std::map<std::string, Contestant>;
using Floats = std::span<float>;
using Values = std::function<float(std::size_t index)>;

class MpiTimer final : public PhaseTimer {
 public:
  [[nodiscard]] double slowest(double seconds) const override {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
  }
};

Timings race(const Contestants& contestants) { return race(MpiTimer(), contestants); }

Floats floats(const TensorView& tensor) {
  return {static_cast<float*>(tensor.data), tensor.count()};
}
TensorView view(Floats values) { return TensorView::of(values.data(), values.size()); }
TensorView allocate(std::size_t count) {
  return TensorView::allocate(DType::kFloat32, {std::int64_t(count)});
}

std::int64_t over_all_ranks(std::int64_t wrong) {
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  return wrong;
}

class Races {
 public:
  Races(Communicator& communicator, std::size_t bytes)
      : communicator_(communicator),
        rank_(communicator.rank()),
        size_(communicator.size()),
        count_(bytes / sizeof(float)),
        share_(count_ / size_) {}

  Timings allreduce() { return race(sums()); }

  // Where MPI would take too long.
  Timings alone() {
    return race({{"ringfuse", summing(input_, [&] { sum(view(input_)); })}});
  }

  Timings staged() {
    BareLoops loops(0);
    Contestants contestants = sums();
    contestants["staged"] = summing(input_, [&] { loops.staged(input_); });
    return race(contestants);
  }

  Timings zero_copy() {
    BareLoops loops(count_);
    const TensorView shared = communicator_.allocate(DType::kFloat32, {std::int64_t(count_)});
    return race({{"ringfuse", summing(floats(shared), [&] { sum(view(floats(shared))); })},
                 {"zero_copy", summing(loops.shared(), [&] { loops.zero_copy(); })}});
  }

  // Not in place: repeated sums would soon leave only infinities to compress.
  Timings compressed() {
    const Values sums = [this](std::size_t i) { return summed_value(0, i, size_); };
    result_ = allocate(count_);
    const auto with = [&](Compression compression, float tolerance) {
      const Call call = [=, this] {
        communicator_.allreduce(view(input_), view(floats(result_)),
                                {.op = ReduceOp::kSum, .compression = compression});
      };
      return Contestant{call, [=, this] { return check(input_, sums, call, tolerance); }};
    };
    // A value may be off by one step of the codes on its way to the sum, and by one on its way
    // back.
    float two_steps = 0;
    for (std::size_t i = 0; i < count_; ++i) two_steps = std::max(two_steps, 2.2F * sums(i));
    return race({{"ringfuse", with(Compression::kNone, 0)},
                 {"float16", with(Compression::kFloat16, 0)},
                 {"int8", with(Compression::kInt8, two_steps / 127)},
                 {"int4", with(Compression::kInt4, two_steps / 7)}});
  }

  // As many bytes of each type.
  Timings halves() {
    return race({{"float32", summing(input_, [&] { sum(view(input_)); })},
                 {"float16", summing_halves(DType::kFloat16)},
                 {"bfloat16", summing_halves(DType::kBFloat16)}});
  }

  Timings bfloat16() {
    Contestants contestants{{"ringfuse", summing_halves(DType::kBFloat16)}};
#ifdef WITH_ONECCL
    static auto* const oneccl = new OneCcl;  // Its destructor would run after MPI_Finalize.
    contestants["oneccl"] = summing_halves(DType::kBFloat16, [&] { oneccl->sum_bfloat16(bits()); });
#endif
    return race(contestants);
  }

  Timings broadcast() {
    const Values roots = [](std::size_t i) { return input_value(0, i, 0); };
    result_ = view(input_);
    return race({{"ringfuse",
                  giving(roots, [&] { communicator_.broadcast(view(input_), view(input_), 0); })},
                 {"mpi", giving(roots, [&] {
                    MPI_Bcast(input_.data(), int(count_), MPI_FLOAT, 0, MPI_COMM_WORLD);
                  })}});
  }

  Timings reducescatter() {
    const Values sums = [&](std::size_t i) { return summed_value(0, rank_ * share_ + i, size_); };
    result_ = allocate(share_);
    const Call ours = [&] {
      communicator_.reducescatter(view(input_), view(floats(result_)), {.op = ReduceOp::kSum});
    };
    const Call theirs = [&] {
      MPI_Reduce_scatter_block(input_.data(), result_.data, int(share_), MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    };
    return race({{"ringfuse", giving(sums, ours)}, {"mpi", giving(sums, theirs)}});
  }

  Timings allgather() {
    return into_buffer([&](std::size_t i) { return input_value(0, i % share_, int(i / share_)); },
                       [&](const TensorView& output) {
                         communicator_.allgather_into(view(input_.first(share_)), output);
                       },
                       MPI_Allgather);
  }

  Timings alltoall() {
    return into_buffer(
        [&](std::size_t i) { return input_value(0, rank_ * share_ + i % share_, int(i / share_)); },
        [&](const TensorView& output) { communicator_.alltoall(view(input_), {}, {output}); },
        MPI_Alltoall);
  }

 private:
  void sum(const TensorView& tensor) {
    communicator_.allreduce(tensor, tensor, {.op = ReduceOp::kSum});
  }

  Contestants sums() {
    return {{"ringfuse", summing(input_, [this] { sum(view(input_)); })},
            {"mpi", summing(input_, [this] {
               MPI_Allreduce(MPI_IN_PLACE, input_.data(), int(count_), MPI_FLOAT, MPI_SUM,
                             MPI_COMM_WORLD);
             })}};
  }

  Timings into_buffer(const Values& expected, const std::function<void(const TensorView&)>& ours,
                      decltype(&MPI_Allgather) theirs) {
    const TensorView buffer = allocate(count_);
    const auto filling = [&](const Call& call) {
      Contestant contestant = giving(expected, call);
      contestant.check = [=, this, check = contestant.check] {
        std::ranges::fill(floats(buffer), -1);
        result_ = buffer;
        return check();
      };
      return contestant;
    };
    const TensorView output = view(floats(buffer));
    return race({{"ringfuse", filling([&] { ours(output); })},
                 {"mpi", filling([&] {
                    theirs(input_.data(), int(share_), MPI_FLOAT, buffer.data, int(share_),
                           MPI_FLOAT, MPI_COMM_WORLD);
                  })}});
  }

  Contestant summing(Floats values, const Call& call) {
    return {call, [=, this] {
              result_ = view(values);
              return check(
                  values, [this](std::size_t i) { return summed_value(0, i, size_); }, call);
            }};
  }

  std::span<std::uint16_t> bits() {
    return {reinterpret_cast<std::uint16_t*>(input_.data()), 2 * count_};
  }

  Contestant summing_halves(DType dtype) {
    return summing_halves(dtype, [=, this] {
      sum({bits().data(), dtype, {std::int64_t(bits().size())}});
    });
  }

  Contestant summing_halves(DType dtype, const Call& call) {
    const std::uint16_t one = dtype == DType::kFloat16 ? 0x3c00 : 0x3f80;
    const std::uint16_t two = 0x4000;
    return {call, [=, this] {
              const auto is_set = [](std::size_t i) { return i % 251 % 2 == 0; };
              for (std::size_t i = 0; i < bits().size(); ++i)
                bits()[i] = is_set(i) && rank_ < 2 ? one : 0;
              call();
              std::int64_t wrong = 0;
              for (std::size_t i = 0; i < bits().size(); ++i)
                wrong += bits()[i] == (is_set(i) ? two : 0) ? 0 : 1;
              return over_all_ranks(wrong);
            }};
  }

  // One that leaves `expected` in `result_`.
  Contestant giving(const Values& expected, const Call& call) {
    return {call, [=, this] { return check(input_, expected, call); }};
  }

  std::int64_t check(Floats input, const Values& expected, const Call& call, float tolerance = 0) {
    if (result_.data != nullptr) std::ranges::fill(floats(result_), -1.F);
    for (std::size_t i = 0; i < input.size(); ++i) input[i] = input_value(0, i, rank_);
    call();
    std::int64_t wrong = 0;
    std::size_t at = 0;
    for (const float value : floats(result_))
      wrong += std::abs(value - expected(at++)) <= tolerance ? 0 : 1;
    return over_all_ranks(wrong);
  }

  Communicator& communicator_;
  int rank_;
  int size_;
  std::size_t count_;
  std::size_t share_;
  TensorView memory_ = allocate(count_);
  Floats input_ = floats(memory_);
  TensorView result_;
};

Communicator join_over_tcp() {
  Rendezvous rendezvous;
  MPI_Comm_rank(MPI_COMM_WORLD, &rendezvous.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rendezvous.size);
  rendezvous.allgather = [size = rendezvous.size](const std::string& mine) {
    std::string all(mine.size() * size, '\0');
    MPI_Allgather(mine.data(), int(mine.size()), MPI_CHAR, all.data(), int(mine.size()), MPI_CHAR,
                  MPI_COMM_WORLD);
    return all;
  };
  return Communicator::from_environment(nullptr, {.rendezvous = rendezvous});
}

void run(bool over_mpi, std::span<const std::string> requests) {
  const std::map<std::string, Timings (Races::*)()> races{{"allreduce", &Races::allreduce},
                                                          {"alone", &Races::alone},
                                                          {"staged", &Races::staged},
                                                          {"zero_copy", &Races::zero_copy},
                                                          {"compressed", &Races::compressed},
                                                          {"halves", &Races::halves},
                                                          {"bfloat16", &Races::bfloat16},
                                                          {"broadcast", &Races::broadcast},
                                                          {"reducescatter", &Races::reducescatter},
                                                          {"allgather", &Races::allgather},
                                                          {"alltoall", &Races::alltoall}};
  Communicator communicator = over_mpi ? Communicator::from_environment() : join_over_tcp();
  for (const std::string& request : requests) {
    const std::string name = request.substr(0, request.find(':'));
    const std::size_t bytes = std::stoull(request.substr(name.size() + 1));
    const Timings timings = (Races(communicator, bytes).*races.at(name))();
    if (communicator.rank() != 0) continue;
    std::int64_t wrong = 0;
    std::cout << R"({"race": ")" << name << R"(", "bytes": )" << bytes;
    for (const auto& [contestant, timing] : timings) {
      std::cout << ", \"" << contestant << "\": " << timing.first;
      wrong += timing.second;
    }
    std::cout << R"(, "wrong": )" << wrong << "}\n" << std::flush;
  }
}

}  // namespace
}  // namespace ringfuse::bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that ends the job
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const bool over_mpi = arguments.at(0) == "mpi";
  // Threads slow MPI's small messages, so it is asked for them only where Ringfuse's `init` would.
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, over_mpi ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  ringfuse::bench::run(over_mpi, std::span(arguments).subspan(1));
  MPI_Finalize();
}

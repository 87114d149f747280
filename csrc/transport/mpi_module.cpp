// The transport over MPI: a library of its own, so that Ringfuse loads where MPI is absent.
#include "transport/mpi_module.h"

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <vector>

#include "ringfuse/errors.h"
#include "transport/mpi_process.h"

namespace ringfuse {
namespace {

using mpi::check;
using mpi::finalized;

// MPI buffers without limit what a sender that runs ahead has sent, as a broadcast's root can. So
// after this many more bytes to a rank than from it, a send waits for its receive. With traffic
// both ways there is no need, and the answer could lie behind that rank's data until its next MPI
// call.
constexpr std::size_t kMostUnconfirmedBytes = std::size_t{4} << 20;

class MpiTransport final : public Transport {
 public:
  MpiTransport(const Membership& membership, Duration patience) {
    MPI_Query_thread(&thread_level_);
    const auto lock = enter();
    communicator_ = mpi::make_communicator(membership, patience);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
    unconfirmed_bytes_.resize(size_);
    int* largest_tag = nullptr;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found);
    if (found != 0) largest_tag_ = *largest_tag;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] std::string_view name() const override { return "mpi"; }
  [[nodiscard]] int largest_tag() const override { return largest_tag_; }

  // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests outlive these calls
  Request send(int peer, int tag, std::span<const std::byte> message) override {
    const auto lock = enter();
    MPI_Request request = MPI_REQUEST_NULL;
    std::size_t& unconfirmed = unconfirmed_bytes_[peer] += message.size();
    const bool confirms = unconfirmed >= kMostUnconfirmedBytes;
    if (confirms) unconfirmed = 0;
    check((confirms ? MPI_Issend : MPI_Isend)(message.data(), int(message.size()), MPI_BYTE, peer,
                                              tag, communicator_, &request),
          "MPI_Isend");
    return wrap(request);
  }

  Request receive(int peer, int tag, std::span<std::byte> message) override {
    const auto lock = enter();
    MPI_Request request = MPI_REQUEST_NULL;
    unconfirmed_bytes_[peer] -= std::min(unconfirmed_bytes_[peer], message.size());
    check(MPI_Irecv(message.data(), int(message.size()), MPI_BYTE, peer, tag, communicator_,
                    &request),
          "MPI_Irecv");
    return wrap(request);
  }
  // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

  bool test(Request wrapped) override {
    const auto lock = enter();
    MPI_Request request = unwrap(wrapped);
    int done = 0;
    const int status = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    if (status != MPI_SUCCESS) broken_ = true;
    check(status, "MPI_Test");
    return done != 0;
  }

  void cancel(Request wrapped) noexcept override {
    const std::lock_guard lock(mutex_);
    if (finalized()) return;
    MPI_Request request = unwrap(wrapped);
    int done = 0;
    // After an error there is no telling which requests MPI has already freed.
    if (!broken_ && may_call_from_this_thread()) {
      MPI_Cancel(&request);
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
      if (done == 0) MPI_Request_free(&request);
    }
    if (done == 0) holds_buffers_ = true;
  }

  bool probe(int peer, int tag) override {
    const auto lock = enter();
    int found = 0;
    check(MPI_Iprobe(peer, tag, communicator_, &found, MPI_STATUS_IGNORE), "MPI_Iprobe");
    return found != 0;
  }

  [[nodiscard]] bool allows_background_thread() const override {
    return thread_level_ == MPI_THREAD_MULTIPLE;
  }
  [[nodiscard]] bool holds_buffers() const override { return holds_buffers_; }
  void note_failure() noexcept override { mpi::note_failure(); }

 private:
  static_assert(sizeof(MPI_Request) <= sizeof(Request));

  static Request wrap(MPI_Request request) {
    Request wrapped = 0;
    std::memcpy(&wrapped, &request, sizeof(MPI_Request));
    return wrapped;
  }

  static MPI_Request unwrap(Request wrapped) {
    MPI_Request request = MPI_REQUEST_NULL;
    std::memcpy(&request, &wrapped, sizeof(MPI_Request));
    return request;
  }

  [[nodiscard]] bool may_call_from_this_thread() const {
    int is_main = 1;
    if (thread_level_ < MPI_THREAD_SERIALIZED) MPI_Is_thread_main(&is_main);
    return is_main != 0;
  }

  std::unique_lock<std::mutex> enter() {
    if (finalized()) throw Error("the program finalized MPI while Ringfuse was still using it");
    if (!may_call_from_this_thread()) {
      throw Error(
          "MPI was initialised for its main thread only; wait on that thread, or initialise MPI "
          "with MPI_THREAD_MULTIPLE");
    }
    return std::unique_lock(mutex_);
  }

  std::mutex mutex_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int thread_level_ = MPI_THREAD_SINGLE;
  int rank_ = 0;
  int size_ = 1;
  int largest_tag_ = 32767;  // The least that the standard allows.
  std::vector<std::size_t> unconfirmed_bytes_;
  bool broken_ = false;
  std::atomic<bool> holds_buffers_{false};
};

std::unique_ptr<Transport> open_transport(const Settings& settings, const Membership& membership) {
  int initialised = 0;
  MPI_Initialized(&initialised);
  if (initialised != 0) {
    if (finalized()) throw Error("MPI has been finalized, and cannot be initialised again");
    return std::make_unique<MpiTransport>(membership, settings.init_timeout);
  }
  if (membership.mpi_communicator) {
    throw Error("the communicator belongs to another MPI library than Ringfuse's");
  }
  mpi::initialise(!settings.mpi_threads_disable, settings.init_timeout);
  // That has waited for all ranks, so from here on a silence is the network's.
  return std::make_unique<MpiTransport>(membership, 2 * settings.handshake_limit());
}

std::string library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.data();
}

void sum_floats(const void* input, void* output, int count) {
  MPI_Allreduce(input == output ? MPI_IN_PLACE : input, output, count, MPI_FLOAT, MPI_SUM,
                MPI_COMM_WORLD);
}

double combined(double value, MPI_Handle op) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, op, MPI_COMM_WORLD);
  return value;
}

constexpr MpiModule kModule{open_transport, library_version, sum_floats,
                            [](double value) { return combined(value, MPI_SUM); },
                            [](double value) { return combined(value, MPI_MAX); }};

}  // namespace
}  // namespace ringfuse

const ringfuse::MpiModule* ringfuse_mpi_module() { return &ringfuse::kModule; }

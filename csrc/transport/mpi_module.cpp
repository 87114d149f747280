// The transport over MPI: a library of its own, so that Ringfuse loads where MPI is absent.
#include "transport/mpi_module.h"

#include <mpi.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

// MPI can be initialised once in a process, so these outlive any one transport.
pid_t initialising_process = 0;
std::atomic<bool> job_failed{false};

bool finalized() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(std::string(call) + " failed: " + text.data());
}

void initialise_once(bool request_threads) {
  if (finalized()) throw Error("MPI has been finalized, and cannot be initialised again");
  int initialised = 0;
  MPI_Initialized(&initialised);
  if (initialised != 0) return;
  int level = 0;
  check(MPI_Init_thread(nullptr, nullptr,
                        request_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED, &level),
        "MPI_Init_thread");
  initialising_process = getpid();
  std::atexit([] {
    // MPI_Finalize waits for every rank, which would be for ever if one has died.
    if (getpid() == initialising_process && !job_failed && !finalized()) MPI_Finalize();
  });
}

class MpiTransport final : public Transport {
 public:
  // The duplicate is never freed. MPI would give its context to a later communicator, which would
  // then receive the messages that an unfinished round left behind.
  MpiTransport() {
    MPI_Query_thread(&thread_level_);
    const auto lock = enter();
    check(MPI_Comm_dup(MPI_COMM_WORLD, &communicator_), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests outlive these calls
  Request send(int peer, int tag, std::span<const std::byte> message) override {
    const auto lock = enter();
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Isend(message.data(), int(message.size()), MPI_BYTE, peer, tag, communicator_,
                    &request),
          "MPI_Isend");
    return wrap(request);
  }

  Request receive(int peer, int tag, std::span<std::byte> message) override {
    const auto lock = enter();
    MPI_Request request = MPI_REQUEST_NULL;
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
  void note_failure() noexcept override { job_failed = true; }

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
  bool broken_ = false;
  std::atomic<bool> holds_buffers_{false};
};

}  // namespace
}  // namespace ringfuse

ringfuse::Transport* ringfuse_open_mpi_transport(bool request_threads) {
  ringfuse::initialise_once(request_threads);
  return new ringfuse::MpiTransport();
}

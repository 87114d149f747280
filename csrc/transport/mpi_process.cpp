#include "transport/mpi_process.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>

#include "core/settings.h"
#include "core/text.h"
#include "ringfuse/errors.h"
#include "transport/members.h"
#include "transport/transport.h"

namespace ringfuse::mpi {
namespace {

pid_t initialising_process = 0;
std::atomic<bool> job_failed{false};

bool is_complete(MPI_Request& request) {
  int done = 0;
  return MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
}

void pause_between_polls() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

// Ends the process if it outlasts its limit. For MPI's calls that block.
class Deadline {
 public:
  Deadline(Duration limit, std::string complaint)
      : thread_([met = met_.get_future(), limit, text = std::move(complaint)] {
          if (met.wait_for(limit) == std::future_status::ready) return;
          std::fprintf(stderr, "ringfuse: %s\n", text.c_str());
          std::_Exit(1);
        }) {}
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;
  ~Deadline() { met_.set_value(); }

 private:
  std::promise<void> met_;
  std::jthread thread_;
};

std::string no_answer_within(Duration patience) {
  return cat("MPI could not reach all ranks within ", whole_seconds(patience),
             " s. If the hosts have interfaces that do not connect them, such as docker0, name one "
             "that does in OMPI_MCA_btl_tcp_if_include, or start the job with `ringfuse run`");
}

// A rank in MPI_Finalize waits for the others in silence, so one that calls `init` again would
// wait for it for ever. Each rank therefore tells the next when it will make no more calls.
class LeaveNotice {
 public:
  [[nodiscard]] bool armed() const { return communicator_ != MPI_COMM_NULL; }

  void arm(MPI_Comm communicator) {
    communicator_ = communicator;
    MPI_Comm_rank(communicator, &rank_);
    MPI_Comm_size(communicator, &size_);
    MPI_Irecv(nullptr, 0, MPI_BYTE, (rank_ + size_ - 1) % size_, kLeaveTag, communicator, &heard_);
    // MPI_Finalize begins by deleting MPI_COMM_SELF's attributes, whoever calls it.
    int key = 0;
    MPI_Comm_create_keyval(
        [](MPI_Comm, int, void*, void*, void*, int* is_copied) {
          *is_copied = 0;
          return MPI_SUCCESS;
        },
        [](MPI_Comm, int, void* self, void*) {
          static_cast<LeaveNotice*>(self)->finish();
          return MPI_SUCCESS;
        },
        &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
  }

  bool heard() { return armed() && is_complete(heard_); }

  void say() {
    if (said_) return;
    said_ = true;
    MPI_Send(nullptr, 0, MPI_BYTE, (rank_ + 1) % size_, kLeaveTag, communicator_);
  }

 private:
  void finish() {
    if (job_failed) return;
    say();
    while (!heard()) pause_between_polls();
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  MPI_Request heard_ = MPI_REQUEST_NULL;
  int rank_ = 0;
  int size_ = 1;
  bool said_ = false;
};

LeaveNotice leave_notice;

// MPI_Finalize waits for every rank. After a failure that could be for ever, whereas an exit
// without it makes the launcher end the job.
void finalize_at_exit(int status, void* /*unused*/) {
  if (getpid() == initialising_process && status == 0 && !job_failed && !finalized())
    MPI_Finalize();
}

}  // namespace

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(std::string(call) + " failed: " + text.data());
}

bool finalized() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

void initialise(bool request_threads, Duration patience) {
  const Deadline deadline(patience, not_all_came_within(patience));
  // hwloc looks for X displays on ports 6000 to 6009, and would wait for ever for a TensorBoard.
  setenv("HWLOC_COMPONENTS", "-gl", 0);
  int level = 0;
  check(MPI_Init_thread(nullptr, nullptr,
                        request_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED, &level),
        "MPI_Init_thread");
  initialising_process = getpid();
  on_exit(finalize_at_exit, nullptr);
}

namespace {

MPI_Comm duplicate_world(Duration patience) {
  const TimePoint deadline = Clock::now() + patience;
  static MPI_Comm duplicate = MPI_COMM_NULL;  // An abandoned request may still write here.
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(MPI_COMM_WORLD, &duplicate, &request), "MPI_Comm_idup");
  // A rank that takes part here cannot end before the handshake that follows.
  for (; !is_complete(request); pause_between_polls()) {
    if (Clock::now() > deadline) {
      note_failure();
      throw Error(no_answer_within(patience));
    }
    if (!leave_notice.heard()) continue;
    leave_notice.say();
    note_failure();
    throw ShutdownError(
        "the job cannot start again: another rank has reached the end of its program");
  }
  MPI_Comm_set_errhandler(duplicate, MPI_ERRORS_RETURN);
  if (!leave_notice.armed()) leave_notice.arm(duplicate);
  return duplicate;
}

MPI_Comm select_from_world(const std::vector<int>& members) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  check_members(members, rank, size);
  MPI_Group world{};
  MPI_Group group{};
  MPI_Comm selected = MPI_COMM_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_incl(world, int(members.size()), members.data(), &group);
  const int status = MPI_Comm_create_group(MPI_COMM_WORLD, group, kSetupTag, &selected);
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  check(status, "MPI_Comm_create_group");
  return selected;
}

}  // namespace

// The result is never freed. MPI would give its context to a later communicator, which would then
// receive the messages that an unfinished round left behind.
MPI_Comm make_communicator(const Membership& membership, Duration patience) {
  if (job_failed)
    throw ShutdownError("an MPI job cannot start again after one of its ranks failed");
  if (!membership.mpi_communicator && membership.ranks.empty()) return duplicate_world(patience);
  const Deadline deadline(patience, no_answer_within(patience));
  MPI_Comm made = MPI_COMM_NULL;
  if (membership.mpi_communicator) {
    check(MPI_Comm_dup(MPI_Comm_f2c(*membership.mpi_communicator), &made), "MPI_Comm_dup");
  } else {
    made = select_from_world(membership.ranks);
  }
  MPI_Comm_set_errhandler(made, MPI_ERRORS_RETURN);
  return made;
}

void note_failure() noexcept { job_failed = true; }

}  // namespace ringfuse::mpi

#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/clock.h"
#include "core/range.h"
#include "ops/kind.h"
#include "ops/memory_claims.h"
#include "ringfuse/communicator.h"

namespace ringfuse {

namespace cuda {
class Ordering;
}

std::string capital_name_of(Kind kind);
std::string_view name_of(Compression compression);

constexpr bool quantizes(Compression compression) {
  return compression == Compression::kInt8 || compression == Compression::kInt4;
}

// What all ranks must agree on, apart from the tensors and `ReduceOptions`.
struct OpDescriptor {
  Kind kind = Kind::kBarrier;
  bool grouped = false;
  bool allows_join = false;  // Whether it may run without the ranks that have joined.
  int root = 0;              // A rank of the job. Of a message, the other rank or `kAnySource`.
  int gpu_slot = kHost;      // Which of a rank's GPUs, in the order of their first use in the set.
  bool even = false;         // An allgather to which all ranks give as many rows.

  [[nodiscard]] const KindTraits& traits() const { return traits_of(kind); }
  // Whether the ranks' inputs may differ in their number of rows.
  [[nodiscard]] bool rows_may_differ() const { return traits().gathers && !even; }
  // Unnamed operations are numbered apart for each value of this.
  [[nodiscard]] std::size_t series() const { return 2 * std::size_t(kind) + (grouped ? 1 : 0); }
  // "grouped_allreduce"
  [[nodiscard]] std::string title() const;
  static OpDescriptor titled(std::string_view title);
};

// Ranks pair operations by key, and require equal signatures. `number` is 0 if there is a name.
std::uint64_t key_of(int set, const OpDescriptor& descriptor, std::uint64_t number,
                     std::string_view name);
std::uint64_t signature_of(std::uint64_t key, const OpDescriptor& descriptor,
                           const ReduceOptions& options, std::span<const TensorView> inputs,
                           bool failed);

// As in Horovod: "allreduce.loss", or with no name "allreduce.noname.3".
std::string label_of(const OpDescriptor& descriptor, std::uint64_t number, std::string_view name);

// One submitted collective.
struct Operation : OpDescriptor, std::enable_shared_from_this<Operation> {  // NOLINT(*-inheritance)
  Operation();  // Not inline, or `make_shared` would first fill all of it with zeros.

  ReduceOptions options;  // Kinds that do not reduce use only the name.
  // Nearly all have one input and one output, which so need no allocation.
  alignas(TensorView) std::array<std::byte, 2 * sizeof(TensorView)> room;
  std::pmr::monotonic_buffer_resource memory{room.data(), room.size()};
  std::pmr::vector<TensorView> inputs{&memory};
  // Filled in when it runs, if it `has_results`. One with no data drops what is written to it.
  std::pmr::vector<TensorView> outputs{&memory};
  std::vector<std::int64_t> splits;  // An alltoall's rows for each rank.
  // If these and the output's are all equal, their value. It is part of the digest, so that ranks
  // with equal digests need not exchange them.
  std::int64_t even_split = -1;
  bool input_is_in_output = false;  // As this rank's part of an allgather.
  bool has_results = false;         // Whether the engine allocates its outputs.
  int gpu = kHost;
  // Whether agreement leaves something open before a launch on a GPU. Until then it is this rank's
  // own view, and afterwards true if it was so on any rank.
  bool needs_vote = false;
  bool urgent = false;  // It gains nothing from waiting to fuse, and a GPU or a link is idle.
  std::shared_ptr<cuda::Ordering> ordering;  // On a GPU, once it is submitted.
  TimePoint joined_at{};  // Of a join; zero once a round has ended with it still waiting.
  // Made by the engine for a rank that has joined. Its tensors have no data.
  bool stands_in = false;
  // Holds the place of a call that raised an error on this rank. It has no tensors, and no waiter.
  bool refused = false;
  // The label of a pending broadcast of the same tensor. The root must have that one too.
  std::string twin;
  MemoryClaims::Claim claim;
  std::weak_ptr<Engine> engine;
  std::atomic<int> other_handles{0};  // Beyond the first.
  // The program may never wait for it. So a later operation on its memory does, and is not refused.
  std::atomic<bool> abandoned{false};

  // Set by `identify` and `sign`.
  int set = 0;
  std::uint64_t number = 0;
  std::uint64_t key = 0;
  std::uint64_t signature = 0;

  // Known once it is agreed.
  // Of each output that gathers. It starts as what the caller expects, if the caller has said.
  std::vector<std::vector<std::int64_t>> rows_by_rank;
  std::int64_t longest_split = 0;  // Of an alltoall, over all ranks.
  int last_to_join = 0;
  bool has_all_ranks = true;  // And no stand-in.

  // Of a message.
  int peer = 0;  // `root` as a rank of the set; once it is matched, never `kAnySource`.
  int tag = 0;
  int sender = 0;  // A rank of the job.
  TimePoint matched_at{};

  std::size_t pending_slot = 0;
  std::atomic<bool> agreed{false};  // From then on it waits for no rank's submission.

  std::size_t finished_tensors = 0;
  std::exception_ptr error;
  std::exception_ptr own_error;  // One of this rank alone, which must still do its part.
  std::atomic<bool> done{false};

  // `unnamed_number` counts the series' unnamed operations, and matters only without a name.
  void identify(int in_set, std::uint64_t unnamed_number);
  void sign();
  void refuse(const std::string& reason);

  // Its memory stays claimed until the program knows that it is complete, so that whether another
  // operation may use it does not depend on timing. The later of these two frees it.
  void release_by_engine() { release(1); }
  void release_by_program() { release(2); }
  void abandon() {
    abandoned.store(true, std::memory_order_release);
    release_by_program();
  }

  [[nodiscard]] std::string label() const;
  // "grouped_allreduce.g_1of2"
  [[nodiscard]] std::string label(std::size_t tensor) const;
  [[nodiscard]] std::string error_message() const;

  void throw_if_failed() const {
    if (error) std::rethrow_exception(error);
  }
  // Ends a wait: on a GPU, puts the later work of `stream`, or else of its tensors' streams, after
  // it. Then throws its error.
  void hand_over(std::optional<Stream> stream = {}) const;

 private:
  void release(int party);

  std::atomic<int> released_by_{0};
};

using OperationPtr = std::shared_ptr<Operation>;

// The elements in one row of a tensor with at least one dimension.
std::size_t row_length(const TensorView& tensor);

// The rows of a reducescatter that go to `rank`.
Range share_of_rows(std::int64_t rows, int rank, int size);

}  // namespace ringfuse

#include "ops/plan.h"

#include <algorithm>

#include "core/dtype.h"

namespace ringfuse {
namespace {

bool same_transfer(const Operation& a, const Operation& b) {
  const ReduceOptions& x = a.options;
  const ReduceOptions& y = b.options;
  if (x.bucket || y.bucket || a.traits().has_splits) return &a == &b;
  return a.kind == b.kind && a.root == b.root && a.gpu_slot == b.gpu_slot && x.op == y.op &&
         x.prescale == y.prescale && x.postscale == y.postscale && x.compression == y.compression;
}

std::vector<Range> one_after_another(std::span<const std::int64_t> rows, std::size_t row_length) {
  std::vector<Range> ranges;
  for (const std::int64_t count : rows) {
    ranges.push_back({ranges.empty() ? 0 : ranges.back().end(), std::size_t(count) * row_length});
  }
  return ranges;
}

}  // namespace

std::vector<Range> Member::outgoing(int size) const {
  std::vector<std::int64_t> rows = operation->splits;
  for (int rank = int(rows.size()); rank < size; ++rank) {
    rows.push_back(std::int64_t(share_of_rows(input().shape[0], rank, size).count));
  }
  return one_after_another(rows, row_length(input()));
}

std::vector<Range> Member::incoming() const {
  return one_after_another(operation->rows_by_rank[index], row_length(input()));
}

DType Batch::wire_dtype() const {
  const Compression compression = first().options.compression;
  const bool wide = dtype() == DType::kFloat32 || dtype() == DType::kFloat64;
  if (!wide || compression == Compression::kNone || quantizes(compression)) return dtype();
  return compression == Compression::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

std::optional<Codec> Batch::codec() const {
  const ReduceOptions& options = first().options;
  const bool adds = options.op == ReduceOp::kSum || options.op == ReduceOp::kAverage;
  if (!quantizes(options.compression) || !adds || !is_real_float(dtype()) ||
      first().kind == Kind::kReduce) {
    return {};
  }
  return Codec{options.compression == Compression::kInt8 ? 8 : 4};
}

Reduction Batch::reduction(int size) const {
  return reduction_for(first().options, wire_dtype(), size);
}

int Batch::root_in(std::span<const int> job_ranks) const {
  return int(std::find(job_ranks.begin(), job_ranks.end(), first().root) - job_ranks.begin());
}

void sort_by_key(std::vector<OperationPtr>& operations) {
  if (operations.size() < 2) return;
  // With the keys at hand, comparisons miss no cache.
  std::vector<std::pair<std::uint64_t, OperationPtr>> keyed;
  keyed.reserve(operations.size());
  for (OperationPtr& operation : operations)
    keyed.emplace_back(operation->key, std::move(operation));
  std::sort(keyed.begin(), keyed.end(),
            [](const auto& a, const auto& b) { return a.first < b.first; });
  for (std::size_t i = 0; i < keyed.size(); ++i) operations[i] = std::move(keyed[i].second);
}

void plan_batches(std::span<const OperationPtr> operations, std::uint64_t threshold,
                  std::vector<Batch>& batches) {
  // Bounds the search when few tensors can fuse, so that planning stays linear.
  constexpr std::size_t kOpenBatches = 64;
  batches.clear();
  for (const OperationPtr& operation : operations) {
    if (operation->error) continue;
    for (std::size_t index = 0; index < operation->outputs.size(); ++index) {
      Member member{operation, index};
      const std::size_t bytes = member.bytes();
      const auto oldest_open =
          batches.rbegin() +
          std::ptrdiff_t(threshold == 0 ? 0 : std::min(kOpenBatches, batches.size()));
      const auto open = std::find_if(batches.rbegin(), oldest_open, [&](const Batch& batch) {
        return batch.bytes + bytes <= threshold && batch.dtype() == member.input().dtype &&
               same_transfer(batch.first(), *operation);
      });
      Batch& batch = open == oldest_open ? batches.emplace_back() : *open;
      batch.members.push_back(std::move(member));
      batch.bytes += bytes;
    }
  }
}

}  // namespace ringfuse

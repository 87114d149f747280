#include "ops/memory_claims.h"

#include <algorithm>
#include <stdexcept>

#include "core/text.h"
#include "ops/operation.h"

namespace ringfuse {
namespace {

TensorView bytes_in(Extent extent) {
  // NOLINTNEXTLINE(*-int-to-ptr)
  return {reinterpret_cast<void*>(extent.begin), DType::kUInt8, {extent.end - extent.begin}};
}

bool is_in_place(const Operation& operation, std::size_t index) {
  return operation.input_is_in_output ||
         (index < operation.outputs.size() &&
          same_elements(operation.inputs[index], operation.outputs[index]));
}

// Two broadcasts of one tensor from one root write the same bytes, as those of tied weights do.
bool are_twins(const Operation& a, const Operation& b) {
  return a.kind == Kind::kBroadcast && b.kind == Kind::kBroadcast && &a != &b && a.set == b.set &&
         a.root == b.root && is_in_place(a, 0) && is_in_place(b, 0) &&
         same_elements(a.inputs[0], b.inputs[0]);
}

}  // namespace

MemoryClaims::Claim& MemoryClaims::Claim::operator=(Claim&& other) noexcept {
  const Claim old(std::move(*this));
  claims_ = std::move(other.claims_);
  last_ = other.last_;
  return *this;
}

MemoryClaims::Claim::~Claim() {
  if (!claims_) return;
  const std::lock_guard lock(claims_->mutex_);
  for (Entry entry = last_; entry.home != nullptr;) {
    const Entry earlier = entry.use->second.earlier;
    entry.home->erase(entry.use);
    entry = earlier;
  }
  claims_->count_uses();
}

// Calls `visit(earlier)` for each use that shares a byte with this one, unless both only read.
template <class Visit>
void MemoryClaims::for_each_clash(const Use& use, const TensorView& tensor, Visit visit) const {
  const auto look_at = [&](const Use& earlier) {
    if (!use.writes && !earlier.writes) return;
    const TensorView* theirs = earlier.strided;
    if (theirs != nullptr ? overlap(tensor, *theirs) : overlap(tensor, bytes_in(earlier.extent))) {
      visit(earlier);
    }
  };
  for (auto at = apart_.lower_bound(use.extent.end);
       at != apart_.begin() && (--at)->second.extent.intersects(use.extent);) {
    look_at(at->second);
  }
  for (const auto& [begin, earlier] : entangled_) {
    if (earlier.extent.intersects(use.extent)) look_at(earlier);
  }
}

template <class Clash>
void MemoryClaims::add(Claim& claim, Use use, const TensorView& tensor, Clash on_clash) {
  if (tensor.count() == 0 || tensor.data == nullptr) return;
  use.extent = extent_of(tensor);
  use.strided = tensor.strides.empty() ? nullptr : &tensor;
  const auto next = apart_.lower_bound(use.extent.end);
  const bool is_apart =
      next == apart_.begin() || !std::prev(next)->second.extent.intersects(use.extent);
  if (!is_apart || !entangled_.empty()) {
    for_each_clash(use, tensor, [&](const Use& earlier) { on_clash(use, earlier); });
  }
  Uses& home = is_apart ? apart_ : entangled_;
  use.earlier = claim.last_;
  claim.last_ = {&home, home.emplace_hint(is_apart ? next : home.end(), use.extent.begin, use)};
  count_uses();
}

OperationPtr MemoryClaims::claim(Operation& operation) {
  OperationPtr abandoned;
  Claim claim;  // Before the lock, which its destructor takes.
  claim.claims_ = shared_from_this();
  operation.twin.clear();
  const auto on_clash = [&](const Use& use, const Use& earlier) {
    Operation* other = earlier.operation;
    if (other != nullptr && other->abandoned) {
      if (!abandoned) abandoned = other->shared_from_this();
    } else if (other != nullptr && are_twins(operation, *other)) {
      if (operation.twin.empty() || other->label() < operation.twin)
        operation.twin = other->label();
    } else {
      throw std::invalid_argument(operation.label() + ": " + explain(use, earlier));
    }
  };
  const std::lock_guard lock(mutex_);
  for (std::size_t i = 0; i < operation.inputs.size(); ++i) {
    if (!is_in_place(operation, i)) {
      add(claim, {.operation = &operation, .index = i}, operation.inputs[i], on_clash);
    }
    if (i < operation.outputs.size()) {
      add(claim, {.operation = &operation, .index = i, .writes = true}, operation.outputs[i],
          on_clash);
    }
  }
  if (!abandoned) operation.claim = std::move(claim);
  return abandoned;
}

MemoryClaims::Claim MemoryClaims::try_claim(const TensorView& input, const TensorView& output) {
  Claim claim;
  claim.claims_ = shared_from_this();
  bool clashed = false;
  const auto on_clash = [&](const Use& /*use*/, const Use& /*earlier*/) { clashed = true; };
  const std::lock_guard lock(mutex_);
  if (input.data != output.data) add(claim, {}, input, on_clash);
  add(claim, {.writes = true}, output, on_clash);
  if (clashed) return {};
  return claim;
}

void MemoryClaims::check_readable(const TensorView& tensor) {
  if (tensor.count() == 0) return;
  const std::lock_guard lock(mutex_);
  const Use use{.extent = extent_of(tensor)};
  for_each_clash(use, tensor,
                 [&](const Use& earlier) { throw std::invalid_argument(explain(use, earlier)); });
}

std::string MemoryClaims::explain(const Use& use, const Use& earlier) {
  if (earlier.operation == nullptr || earlier.operation != use.operation) {
    return cat("the tensor overlaps memory that ",
               earlier.operation != nullptr ? earlier.operation->label() : "another allreduce",
               earlier.writes ? " writes to" : " reads",
               "; wait for that operation first, or pass a copy");
  }
  if (use.index == earlier.index) return "its output overlaps its input, but is not the input";
  return cat("tensors ", earlier.index + 1, " and ", use.index + 1,
             " use the same memory; list it once, or pass a copy");
}

}  // namespace ringfuse

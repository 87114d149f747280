#include "ops/operation.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <stdexcept>

#include "core/hash.h"
#include "cuda/ordering.h"

namespace ringfuse {

std::string capital_name_of(Kind kind) {
  std::string name(traits_of(kind).name);
  for (char& letter : name) letter = char(std::toupper(letter));
  return name;
}

std::string_view name_of(Compression compression) {
  constexpr std::array kNames{"none", "fp16", "bf16", "int8", "int4"};
  return kNames.at(std::size_t(compression));
}

std::uint64_t key_of(int set, const OpDescriptor& descriptor, std::uint64_t number,
                     std::string_view name) {
  Hash hash;
  hash.add(std::uint64_t(set) << 9 | descriptor.series() << 1 | (name.empty() ? 1U : 0U));
  return (name.empty() ? hash.add(number) : hash.add(name)).value();
}

// Whatever is hashed here, mismatch.cpp must be able to name.
std::uint64_t signature_of(std::uint64_t key, const OpDescriptor& descriptor,
                           const ReduceOptions& options, std::span<const TensorView> inputs,
                           bool failed) {
  const bool scaled = options.prescale != 1 || options.postscale != 1;
  std::uint64_t small = std::uint32_t(descriptor.root);
  for (const int field : {descriptor.gpu_slot + 1, int(options.op) << 4 | int(options.compression),
                          int(descriptor.even) << 4 | int(scaled) << 3 | int(options.bucket) << 2 |
                              int(descriptor.allows_join) << 1 | int(failed)}) {
    small = small << 8 | std::uint64_t(field);
  }
  Hash hash;
  hash.add(small);
  if (scaled) {
    hash.add(std::bit_cast<std::uint64_t>(options.prescale));
    hash.add(std::bit_cast<std::uint64_t>(options.postscale));
  }
  for (const TensorView& input : inputs) {
    hash.add(input.shape.size() << 8 | std::uint64_t(input.dtype));
    if (!input.opaque_type.empty()) hash.add(input.opaque_type);
    for (std::size_t d = descriptor.rows_may_differ() ? 1 : 0; d < input.shape.size(); ++d) {
      hash.add(std::uint64_t(input.shape[d]));
    }
  }
  return hash.add(key).value();  // Last, so that the processor works on both at once.
}

Operation::Operation() = default;  // NOLINT(*-member-init): `room` is raw memory

void Operation::identify(int in_set, std::uint64_t unnamed_number) {
  set = in_set;
  number = options.name.empty() ? unnamed_number : 0;
  key = key_of(set, *this, number, options.name);
}

void Operation::sign() {
  signature = signature_of(key, *this, options, inputs, bool(error));
  if (!twin.empty()) signature = Hash().add(signature).add(twin).value();
}

void Operation::refuse(const std::string& reason) {
  refused = true;
  error = std::make_exception_ptr(std::invalid_argument(reason));
  options = {.name = std::move(options.name)};
  gpu = kHost;
  claim = {};
  inputs.clear();
  outputs.clear();
}

void Operation::release(int party) {
  constexpr int kBoth = 3;
  if ((released_by_.load() & party) != 0) return;  // Quicker, for the many calls that repeat it.
  if ((released_by_.fetch_or(party) ^ party) != kBoth) return;
  claim = {};
  for (TensorView& input : inputs) input.owner.reset();
  if (has_results && !error) return;
  for (TensorView& output : outputs) output.owner.reset();
}

std::string OpDescriptor::title() const {
  return (grouped ? "grouped_" : "") + std::string(traits_of(kind).name);
}

OpDescriptor OpDescriptor::titled(std::string_view title) {
  for (std::size_t series = 0; series < 2 * kKindCount; ++series) {
    const OpDescriptor descriptor{.kind = Kind(series / 2), .grouped = series % 2 == 1};
    if (descriptor.title() == title) return descriptor;
  }
  throw std::logic_error("there is no collective called " + std::string(title));
}

std::string label_of(const OpDescriptor& descriptor, std::uint64_t number, std::string_view name) {
  return descriptor.title() + '.' +
         (name.empty() ? "noname." + std::to_string(number) : std::string(name));
}

std::string Operation::label() const { return label_of(*this, number, options.name); }

std::string Operation::label(std::size_t tensor) const {
  if (!grouped) return label();
  return label() + '_' + std::to_string(tensor + 1) + "of" + std::to_string(inputs.size());
}

std::string Operation::error_message() const {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return caught.what();
  }
  return {};
}

void Operation::hand_over(std::optional<Stream> stream) const {
  if (ordering) ordering->precede(stream);
  throw_if_failed();
  if (const std::string* why = ordering ? ordering->why_lost() : nullptr) {
    throw ShutdownError(label() + ": " + *why);
  }
}

std::size_t row_length(const TensorView& tensor) {
  std::size_t length = 1;
  for (std::size_t d = 1; d < tensor.shape.size(); ++d) length *= std::size_t(tensor.shape[d]);
  return length;
}

Range share_of_rows(std::int64_t rows, int rank, int size) {
  const auto even = std::size_t(rows / size);
  const auto spare = int(rows % size);
  return {rank * even + std::min(rank, spare), even + (rank < spare ? 1 : 0)};
}

}  // namespace ringfuse

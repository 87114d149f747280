#include "negotiation/mismatch.h"

#include <algorithm>
#include <array>

#include <charconv>
#include <sstream>

#include "collectives/collectives.h"
#include "core/text.h"

namespace ringfuse {
namespace {

struct Fact {
  std::string topic;  // In Horovod's words, which users' scripts may match on.
  std::string value;  // One line.
};

std::string exactly(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string shared_shape(const Operation& operation, const TensorView& input) {
  std::string shape = format_shape(input.shape);
  if (!operation.rows_may_differ() || input.shape.empty()) return shape;
  return shape.replace(1, shape.find_first_of(",]") - 1, "any");
}

std::string device_of(const Operation& operation) {
  if (operation.gpu_slot == kHost) return "the CPU";
  return operation.gpu_slot == 0 ? "a GPU"
                                 : cat("GPU ", operation.gpu_slot + 1, " of those it used");
}

std::string fault_of(const Operation& operation) {
  std::string fault = operation.error_message();
  std::replace(fault.begin(), fault.end(), '\n', ' ');
  return fault;
}

std::string dtype_of(const TensorView& input) {
  return std::string(input.opaque_type.empty() ? name_of(input.dtype) : input.opaque_type);
}

// Ranks that differ in one of the first facts may have different numbers of the others.
constexpr std::size_t kLeadingFacts = 2;

std::vector<Fact> facts_of(const Operation& operation) {
  const std::string fault = fault_of(operation);
  const ReduceOptions& options = operation.options;
  std::vector<Fact> facts{
      {"calls", operation.refused ? cat("one that was refused (", fault, ')') : "an accepted one"},
      {"numbers of tensors", std::to_string(operation.inputs.size())},
      {"reduction operation", std::string(name_of(options.op))},
      {"prescale and/or postscale factors",
       cat("prescale ", exactly(options.prescale), " and postscale ", exactly(options.postscale))},
      {"root ranks", cat("root ", operation.root)},
      {"bucket options", options.bucket ? "a bucket" : "no bucket"},
      {"compression", std::string(name_of(options.compression))},
      {"join options", operation.allows_join ? "allow_join" : "no allow_join"},
      {"outputs", operation.even ? "an output for equal parts" : "none for equal parts"},
      {"CPU/GPU device selection", device_of(operation)},
      {"sharing of memory",
       operation.twin.empty() ? "a tensor of its own" : "the tensor of " + operation.twin},
  };
  const std::string kind = capital_name_of(operation.kind);
  for (std::size_t i = 0; i < operation.inputs.size(); ++i) {
    const TensorView& input = operation.inputs[i];
    const std::string which =
        operation.grouped ? cat(" in tensor ", i + 1, " of ", operation.inputs.size()) : "";
    facts.push_back({cat("data types", which), dtype_of(input)});
    facts.push_back({cat(kind, " tensor shapes", which), shared_shape(operation, input)});
  }
  facts.push_back({"arguments", fault.empty() ? "valid ones" : cat("invalid ones (", fault, ')')});
  return facts;
}

}  // namespace

std::string explain_mismatch(Context& context, const Operation& operation) {
  constexpr int kMostFindings = 4;
  const std::vector<Fact> facts = facts_of(operation);
  std::string lines;
  for (const Fact& fact : facts) lines += fact.value + '\n';
  if (operation.stands_in) lines.clear();  // A rank that has joined takes no side.
  const std::vector<std::string> blocks = exchange(context, std::as_bytes(std::span(lines)));
  std::vector<std::istringstream> readers;
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < blocks.size(); ++rank) {
    if (blocks[rank].empty()) continue;
    readers.emplace_back(blocks[rank]);
    ranks.push_back(context.job_ranks[rank]);
  }

  std::string explanation = operation.label() + ':';
  int findings = 0;
  for (const Fact& fact : facts) {
    std::vector<std::string> values;
    for (std::istringstream& reader : readers) std::getline(reader, values.emplace_back());
    const std::string disagreement = format_disagreement(values, ranks);
    // Any other difference is the likely reason why only some ranks' arguments are invalid.
    if (disagreement.empty() || (&fact == &facts.back() && findings > 0)) continue;
    explanation += cat(" Mismatched ", fact.topic, ": ", disagreement, '.');
    if (&fact < facts.data() + kLeadingFacts || ++findings == kMostFindings) break;
  }
  return explanation;
}

}  // namespace ringfuse

#include "negotiation/stand_in.h"

#include "core/bytes.h"

namespace ringfuse {
namespace {

struct Writer {
  template <class... Fields>
  void operator()(const Fields&... fields) {
    (append_record(text, fields), ...);
  }
  template <class Sequence>
  void length_of(const Sequence& sequence) {
    (*this)(sequence.size());
  }

  std::string& text;
};

struct Reader {
  template <class... Fields>
  void operator()(Fields&... fields) {
    ((fields = take_record<Fields>(text)), ...);
  }
  template <class Sequence>
  void length_of(Sequence& sequence) {
    std::size_t length = 0;
    (*this)(length);
    sequence.resize(length);
  }

  std::string_view& text;
};

template <class Archive, class AnyOperation, class Text>
void visit(Archive archive, AnyOperation& operation, Text& error) {
  auto& options = operation.options;
  archive(operation.kind, operation.grouped, operation.allows_join, operation.root,
          operation.gpu_slot, operation.number, operation.key, operation.signature, options.op,
          options.prescale, options.postscale, options.bucket, options.compression);
  const auto each_of = [&](auto& sequence) {
    archive.length_of(sequence);
    for (auto& item : sequence) archive(item);
  };
  each_of(options.name);
  each_of(error);
  archive.length_of(operation.inputs);
  for (auto& input : operation.inputs) {
    archive(input.dtype);
    each_of(input.shape);
  }
}

}  // namespace

void describe(const Operation& operation, std::string& text) {
  const std::string error = operation.error_message();
  visit(Writer{text}, operation, error);
}

OperationPtr make_stand_in(std::string_view& text) {
  auto operation = std::make_shared<Operation>();
  std::string error;
  visit(Reader{text}, *operation, error);
  operation->stands_in = true;
  operation->has_results = operation->traits().gathers;
  if (!error.empty()) operation->error = std::make_exception_ptr(Error(error));
  if (!operation->traits().gathers) operation->outputs = operation->inputs;
  for (TensorView& input : operation->inputs) {
    if (operation->traits().gathers && !input.shape.empty()) input.shape[0] = 0;
  }
  return operation;
}

}  // namespace ringfuse

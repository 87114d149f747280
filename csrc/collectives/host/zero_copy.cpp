#include "collectives/host/zero_copy.h"

#include <algorithm>

namespace ringfuse {
namespace {

// One tensor's offsets in the heap's file.
struct Places {
  std::size_t input;
  std::size_t output;
};

}  // namespace

bool show_places(Context& context, const Fused& input, const Fused& output) {
  const Heap* heap = context.heap.own();
  if (heap == nullptr) return false;
  const auto inputs = input.runs();
  const auto outputs = output.runs();
  if (inputs.empty() || outputs.empty() || inputs.size() * sizeof(Places) > kWindowBytes)
    return false;
  auto* places = reinterpret_cast<Places*>(context.host.window());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::optional from = heap->offset_of(inputs[i]);
    const std::optional to = heap->offset_of(outputs[i]);
    if (!from || !to) return false;
    places[i] = {*from, *to};
  }
  return true;
}

void zero_copy_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                         const Fused& output) {
  HostGroup& host = context.host;
  const auto inputs = input.runs();
  const auto outputs = output.runs();
  const auto places = [&](int peer, std::size_t tensor) {
    return reinterpret_cast<const Places*>(host.shown_by(peer))[tensor];
  };
  // Parts of whole cache lines keep the vectors aligned, and two ranks off one line.
  const std::size_t share = divide_up(input.bytes(), host.size() * kApart) * kApart;
  const Range mine = Range{0, input.bytes()}.slice(host.index(), share);
  context.sources.resize(host.size());
  context.results.resize(host.size());
  for (std::size_t i = 0, start = 0; i < inputs.size(); start += inputs[i++].size()) {
    if (start >= mine.end() || start + inputs[i].size() <= mine.begin) continue;
    const std::size_t begin = std::max(start, mine.begin) - start;
    const std::size_t end = std::min(inputs[i].size(), mine.end() - start);
    std::size_t furthest = 0;
    for (int peer = 0; peer < host.size(); ++peer) {
      furthest = std::max({furthest, places(peer, i).input, places(peer, i).output});
    }
    std::byte* file = context.heap.map_up_to(furthest + end);
    for (int peer = 0; peer < host.size(); ++peer) {
      const bool own = peer == host.index();
      context.sources[peer] = (own ? inputs[i].data() : file + places(peer, i).input) + begin;
      context.results[peer] = (own ? outputs[i].data() : file + places(peer, i).output) + begin;
    }
    reduce(reduction, context.sources, context.results, (end - begin) / input.element());
  }
  host.barrier_after_visits();
}

}  // namespace ringfuse

#include "collectives/host/host_steps.h"

#include <algorithm>

#include "collectives/host/zero_copy.h"
#include "kernels/copy.h"

namespace ringfuse {
namespace {

// A range cut into a part for each owner, as it passes through a window cut the same way.
class Parts {
 public:
  Parts(Range range, int owners, std::size_t element, std::size_t most_bytes = kWindowBytes)
      : range_(range),
        owners_(owners),
        element_(element),
        share_bytes_(std::min(most_bytes, kWindowBytes / owners / kApart * kApart)) {}

  [[nodiscard]] int owners() const { return owners_; }
  [[nodiscard]] std::size_t passes() const {
    return divide_up(range_.part(0, owners_).count * element_, share_bytes_);
  }
  [[nodiscard]] Range piece(int owner, std::size_t pass) const {
    return range_.part(owner, owners_).slice(pass, share_bytes_ / element_);
  }
  // Of an owner's piece in the window, and of a pass's piece in the owner's part.
  [[nodiscard]] std::size_t offset(std::size_t place) const { return place * share_bytes_; }

 private:
  Range range_;
  int owners_;
  std::size_t element_;
  std::size_t share_bytes_;
};

void point_sources_at_windows(Context& context, std::size_t offset) {
  context.sources.resize(context.host.size());
  for (int peer = 0; peer < context.host.size(); ++peer) {
    context.sources[peer] = context.host.shown_by(peer) + offset;
  }
}

void show_pieces(HostGroup& host, const Fused& input, const Parts& parts, std::size_t pass) {
  for (int owner = 0; owner < parts.owners(); ++owner) {
    if (owner == host.index()) continue;
    input.gather(parts.piece(owner, pass), host.window() + parts.offset(owner));
  }
}

void point_sources_at_piece(Context& context, const Fused& input, const Parts& parts,
                            std::size_t pass) {
  const int me = context.host.index();
  point_sources_at_windows(context, parts.offset(me));
  context.sources[me] = input.read(parts.piece(me, pass), context.spare());
}

// Takes the result of one piece from a slot of the window, and puts the next piece's input there.
void turn_over(std::byte* slot, const Fused& output, Range done, const Fused& input, Range next) {
  std::byte* out = output.in_place(done);
  const std::byte* in = input.in_place(next);
  if (out != nullptr && in != nullptr && done.count == next.count) {
    return drain_and_refill(slot, out, in, done.count * input.element());
  }
  output.scatter(done, slot);
  input.gather(next, slot);
}

}  // namespace

void reduce_sources(Context& context, const Reduction& reduction, Range range,
                    const Fused& output) {
  std::byte* spare = context.spare();
  reduce(reduction, context.sources, output.prepare(range, spare), range.count);
  output.commit(range, spare);
}

void take_from_window(HostGroup& host, int peer, const Fused& output, Range range) {
  output.scatter(range, host.shown_by(peer));
  if (host.size() == 2) hand_back_lines(host.shown_by(peer), range.count * output.element());
}

void one_shot_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                        const Fused& output) {
  input.gather(input.all(), context.host.window());
  context.host.barrier();
  point_sources_at_windows(context, 0);
  reduce_sources(context, reduction, input.all(), output);
}

Algorithm two_shot_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                             const Fused& output) {
  HostGroup& host = context.host;
  const int me = host.index();
  std::byte* spare = context.spare();
  context.results.resize(host.size());
  const Parts parts(input.all(), host.size(), input.element(), context.costs.host_slice_bytes);
  const bool in_heap = show_places(context, input, output);
  if (!in_heap) show_pieces(host, input, parts, 0);
  const int ranks_in_heap = host.barrier(in_heap);
  if (ranks_in_heap == host.size()) {
    zero_copy_allreduce(context, reduction, input, output);
    return Algorithm::kZeroCopy;
  }
  if (ranks_in_heap > 0) {
    show_pieces(host, input, parts, 0);
    host.barrier();
  }
  for (std::size_t pass = 0; pass < parts.passes(); ++pass) {
    if (pass > 0) host.barrier();
    point_sources_at_piece(context, input, parts, pass);
    const Range mine = parts.piece(me, pass);
    for (int peer = 0; peer < host.size(); ++peer) {
      context.results[peer] =
          peer == me ? output.prepare(mine, spare) : host.shown_by(peer) + parts.offset(me);
    }
    reduce(reduction, context.sources, context.results, mine.count);
    output.commit(mine, spare);
    host.barrier();
    for (int owner = 0; owner < host.size(); ++owner) {
      if (owner == me) continue;
      turn_over(host.window() + parts.offset(owner), output, parts.piece(owner, pass), input,
                parts.piece(owner, pass + 1));
    }
  }
  return Algorithm::kTwoShot;
}

void host_reduce_scatter(Context& context, const Reduction& reduction, const Fused& input,
                         Range range, int owners, std::byte* part) {
  const int me = context.host.index();
  const Parts parts(range, owners, input.element());
  for (std::size_t pass = 0; pass < parts.passes(); ++pass) {
    show_pieces(context.host, input, parts, pass);
    context.host.barrier();
    if (me >= owners) continue;
    point_sources_at_piece(context, input, parts, pass);
    const std::size_t count = parts.piece(me, pass).count;
    reduce(reduction, context.sources, part + parts.offset(pass), count);
    for (int peer = 0; peer < context.host.size(); ++peer) {
      if (peer == me) continue;
      hand_back_lines(context.host.shown_by(peer) + parts.offset(me), count * input.element());
    }
  }
}

void host_allgather(Context& context, const std::byte* part, Range range, int owners,
                    const Fused& output) {
  HostGroup& host = context.host;
  const Parts parts(range, owners, output.element());
  for (std::size_t pass = 0; pass < parts.passes(); ++pass) {
    if (host.index() < owners) {
      copy_bytes(host.window(), part + parts.offset(pass),
                 parts.piece(host.index(), pass).count * output.element());
    }
    host.barrier();
    for (int owner = 0; owner < owners; ++owner) {
      if (owner == host.index()) {
        output.scatter(parts.piece(owner, pass), part + parts.offset(pass));
      } else {
        take_from_window(host, owner, output, parts.piece(owner, pass));
      }
    }
  }
}

void host_broadcast(Context& context, int source, const Fused& data, Range range) {
  HostGroup& host = context.host;
  if (host.size() == 1) return;
  const std::size_t length = kSliceBytes / data.element();
  for (const Range slice : range.slices(length)) {
    if (host.index() == source) data.gather(slice, host.window());
    host.barrier();
    if (host.index() != source) take_from_window(host, source, data, slice);
  }
}

}  // namespace ringfuse

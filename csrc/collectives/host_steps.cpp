#include "collectives/host_steps.h"

#include <cstring>

namespace ringfuse {
namespace {

// A slice of the input, of the window and of each peer's window stay in the core's own cache.
constexpr std::size_t kSliceBytes = std::size_t{64} << 10;

// A range cut into a part for each owner, as it passes through a window cut the same way.
class Parts {
 public:
  Parts(Range range, int owners, std::size_t element)
      : range_(range),
        owners_(owners),
        element_(element),
        share_bytes_(kWindowBytes / owners / kApart * kApart) {}

  [[nodiscard]] std::size_t window_count() const { return owners_ * share_bytes_ / element_; }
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

}  // namespace

void reduce_sources(Context& context, const Reduction& reduction, Range range,
                    const Fused& output) {
  std::byte* spare = context.spare.reserve(kWindowBytes);
  reduce(reduction, context.sources, output.prepare(range, spare), range.count);
  output.commit(range, spare);
}

void one_shot_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                        const Fused& output) {
  HostGroup& host = context.host;
  const std::size_t length = kSliceBytes / input.element();
  for (const Range slice : input.all().slices(length)) {
    input.gather(slice, host.window());
    host.meet();
    point_sources_at_windows(context, 0);
    if (const std::byte* own = input.in_place(slice)) context.sources[host.index()] = own;
    reduce_sources(context, reduction, slice, output);
  }
}

void two_shot_allreduce(Context& context, const Reduction& reduction, const Fused& input,
                        const Fused& output) {
  HostGroup& host = context.host;
  const std::size_t length = Parts({}, host.size(), input.element()).window_count();
  for (const Range slice : input.all().slices(length)) {
    // The slice takes one pass, so its part can be reduced straight into the window after next.
    std::byte* part = host.window_after_next();
    host_reduce_scatter(context, reduction, input, slice, host.size(), part);
    host_allgather(context, part, slice, host.size(), output);
  }
}

void host_reduce_scatter(Context& context, const Reduction& reduction, const Fused& input,
                         Range range, int owners, std::byte* part) {
  HostGroup& host = context.host;
  const int me = host.index();
  const Parts parts(range, owners, input.element());
  for (std::size_t pass = 0; pass < parts.passes(); ++pass) {
    for (int owner = 0; owner < owners; ++owner) {
      if (owner != me) input.gather(parts.piece(owner, pass), host.window() + parts.offset(owner));
    }
    host.meet();
    if (me >= owners) continue;
    const Range piece = parts.piece(me, pass);
    point_sources_at_windows(context, parts.offset(me));
    context.sources[me] = input.read(piece, context.spare.reserve(kWindowBytes));
    reduce(reduction, context.sources, part + parts.offset(pass), piece.count);
  }
}

void host_allgather(Context& context, const std::byte* part, Range range, int owners,
                    const Fused& output) {
  HostGroup& host = context.host;
  const Parts parts(range, owners, output.element());
  for (std::size_t pass = 0; pass < parts.passes(); ++pass) {
    if (host.index() < owners && part != host.window()) {
      std::memcpy(host.window(), part + parts.offset(pass),
                  parts.piece(host.index(), pass).count * output.element());
    }
    host.meet();
    for (int owner = 0; owner < owners; ++owner) {
      output.scatter(parts.piece(owner, pass), host.shown_by(owner));
    }
  }
}

void host_broadcast(Context& context, int source, const Fused& data, Range range) {
  HostGroup& host = context.host;
  if (host.size() == 1) return;
  const std::size_t length = kSliceBytes / data.element();
  for (const Range slice : range.slices(length)) {
    if (host.index() == source) data.gather(slice, host.window());
    host.meet();
    if (host.index() != source) data.scatter(slice, host.shown_by(source));
  }
}

}  // namespace ringfuse

#pragma once

#include <cstddef>

namespace ringfuse {

// `memcpy` for slices. glibc's uses `rep movsb` at these sizes, which on AMD's Zen 3 is five times
// slower when the source lies a few bytes further into its page than the target, as a NumPy
// array's data does.
void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes);

// Starts to take memory that other cores have read back from their caches, so that a later write
// does not wait for that.
void claim_lines(const std::byte* data, std::size_t bytes);

// For the only reader of another core's buffer, once it has read it. Spoils the values, so not even
// their writer may read them back.
// AMD's cores rewrite a line that a peer has written up to 8 times as fast as one that it shares.
void hand_back_lines(std::byte* data, std::size_t bytes);

// Empties `window` into `out` and refills it from `in`, in one pass over its cache lines.
void drain_and_refill(std::byte* window, std::byte* out, const std::byte* in, std::size_t bytes);

}  // namespace ringfuse

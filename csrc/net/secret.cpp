#include "net/secret.h"

#include <unistd.h>

#include <bit>

#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

struct SipState {
  void mix(int rounds) {
    for (; rounds > 0; --rounds) {
      a += b;
      c += d;
      b = std::rotl(b, 13) ^ a;
      d = std::rotl(d, 16) ^ c;
      a = std::rotl(a, 32) + d;
      c += b;
      b = std::rotl(b, 17) ^ c;
      d = std::rotl(d, 21) ^ a;
      c = std::rotl(c, 32);
    }
  }

  void absorb(std::uint64_t word) {
    d ^= word;
    mix(2);
    a ^= word;
  }

  std::uint64_t squeeze() {
    mix(4);
    return a ^ b ^ c ^ d;
  }

  std::uint64_t a, b, c, d;
};

}  // namespace

Secret make_secret() {
  Secret secret{};
  if (getentropy(secret.data(), sizeof secret) != 0) throw Error(with_errno("getentropy failed"));
  return secret;
}

Secret sign(const Secret& key, std::span<const std::byte> message) {
  SipState state{key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d ^ 0xee,
                 key[0] ^ 0x6c7967656e657261, key[1] ^ 0x7465646279746573};
  std::uint64_t word = 0;
  for (std::size_t i = 0; i < message.size(); ++i) {
    word |= std::uint64_t(message[i]) << (8 * (i % 8));
    if (i % 8 < 7) continue;
    state.absorb(word);
    word = 0;
  }
  state.absorb(word | std::uint64_t(message.size()) << 56);
  state.c ^= 0xee;
  const std::uint64_t first = state.squeeze();
  state.b ^= 0xdd;
  return {first, state.squeeze()};
}

}  // namespace ringfuse

#include "transport/tcp_stream.h"

#include <gmock/gmock.h>

#include <cstring>
#include <list>
#include <random>

namespace ringfuse::tcp {
namespace {

using Bytes = std::vector<std::byte>;
using Messages = std::map<int, std::deque<Bytes>>;

constexpr int kTags = 3;

// Random messages through an outbox, taken a few bytes at a time.
Bytes random_stream(std::mt19937& random, Messages& sent) {
  Outbox outbox;
  Bytes stream;
  for (int i = 0; i < 12; ++i) {
    const int tag = int(random() % kTags);
    Bytes& message = sent[tag].emplace_back(random() % 3 == 0 ? 0 : random() % 60);
    for (std::byte& byte : message) byte = std::byte(random());
    Transfer send{0, tag, message};
    for (outbox.post(send); !outbox.empty();) {
      const auto [header, body] = outbox.next();
      const std::span part = header.empty() ? body : header;
      const std::span taken = part.first(1 + random() % part.size());
      stream.insert(stream.end(), taken.begin(), taken.end());
      outbox.advance(taken.size());
    }
    EXPECT_TRUE(send.done);
  }
  return stream;
}

void damage(std::mt19937& random, Bytes& stream) {
  for (unsigned blows = 1 + random() % 3; blows > 0; --blows) {
    const auto place = stream.begin() + std::ptrdiff_t(random() % stream.size());
    if (random() % 4 == 0) {
      stream.erase(place);
    } else {
      *place = std::byte(random());
    }
  }
}

// The oracle: reads a whole stream at once, up to its first fault.
Messages parse(std::span<const std::byte> stream, bool& corrupt) {
  Messages messages;
  for (std::int32_t sequence = 0; stream.size() >= 12; ++sequence) {
    std::array<std::int32_t, 3> words{};
    std::memcpy(words.data(), stream.data(), 12);
    corrupt = words[0] != sequence || words[1] < 0 || words[2] < 0;
    if (corrupt || stream.size() - 12 < std::size_t(words[2])) break;
    const std::span message = stream.subspan(12, words[2]);
    messages[words[1]].emplace_back(message.begin(), message.end());
    stream = stream.subspan(12 + message.size());
  }
  return messages;
}

// Posts and cancels receives for `expected`, in order for each tag.
class Receiver {
 public:
  explicit Receiver(const Messages& expected) : expected_(expected) {}

  void post(int tag) {
    std::list<Receive>& receives = receives_[tag];
    if (!expected_.contains(tag) || receives.size() == expected_.at(tag).size()) return;
    Bytes buffer(expected_.at(tag)[receives.size()].size());
    Receive& receive = receives.emplace_back(Receive{std::move(buffer), {}});
    receive.transfer = {0, tag, receive.buffer};
    inbox.post(receive.transfer);
  }

  void cancel_latest(int tag) {
    std::list<Receive>& receives = receives_[tag];
    if (receives.empty() || receives.back().transfer.done) return;
    inbox.cancel(receives.back().transfer);
    receives.pop_back();
  }

  Messages collect() {
    Messages messages;
    for (const auto& [tag, of_tag] : expected_) {
      for (std::size_t i = 0; i < of_tag.size(); ++i) post(tag);
      for (const Receive& receive : receives_[tag]) {
        if (receive.transfer.done) messages[tag].push_back(receive.buffer);
      }
      EXPECT_FALSE(inbox.holds(tag));
    }
    return messages;
  }

  Inbox inbox;

 private:
  struct Receive {
    Bytes buffer;
    Transfer transfer;
  };
  const Messages& expected_;
  std::map<int, std::list<Receive>> receives_;
};

TEST(TcpStream, AnyBytesInAnyPiecesParseAsTheOracleSays) {
  int corrupt_streams = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    Messages sent;
    Bytes stream = random_stream(random, sent);
    if (seed % 3 > 0) damage(random, stream);
    bool corrupt = false;
    const Messages expected = parse(stream, corrupt);
    ASSERT_TRUE(seed % 3 > 0 || expected == sent) << "seed " << seed;

    Receiver receiver(expected);
    for (std::span<const std::byte> rest = stream; !rest.empty();) {
      if (random() % 2 == 0) receiver.post(int(random() % kTags));
      if (random() % 3 == 0) receiver.cancel_latest(int(random() % kTags));
      const std::size_t piece = std::min<std::size_t>(rest.size(), 1 + random() % 30);
      receiver.inbox.feed(rest.first(piece));
      rest = rest.subspan(piece);
    }
    ASSERT_EQ(receiver.collect(), expected) << "seed " << seed;
    ASSERT_EQ(receiver.inbox.corrupt(), corrupt) << "seed " << seed;
    corrupt_streams += corrupt ? 1 : 0;
  }
  EXPECT_GT(corrupt_streams, 500);
}

TEST(TcpStream, AHeaderAloneClaimsLittleMemory) {
  const Header header{0, 0, std::numeric_limits<std::int32_t>::max()};
  Inbox inbox;
  inbox.feed(std::as_bytes(std::span(&header, 1)));
  EXPECT_LT(inbox.space().size(), 1 << 20);
}

}  // namespace
}  // namespace ringfuse::tcp

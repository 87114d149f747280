#include "p2p/protocol.h"

#include <algorithm>

#include "core/hash.h"
#include "core/strided.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse::p2p {
namespace {

constexpr std::size_t kEagerBytes = Inbox::kPayloadBytes;
constexpr std::size_t kShownOfLongName = 8;

Envelope describe(Step step, const Operation& operation, std::uint64_t id) {
  const TensorView& tensor = operation.inputs[0];
  Envelope envelope{.step = step,
                    .is_dense = is_dense(tensor),
                    .counts_bytes = !tensor.opaque_type.empty() && size_of(tensor.dtype) == 1,
                    .gpu = operation.gpu,
                    .tag = operation.tag,
                    .id = id,
                    .count = tensor.count(),
                    .address = static_cast<const std::byte*>(tensor.data)};
  const std::string_view name =
      tensor.opaque_type.empty() ? name_of(tensor.dtype) : tensor.opaque_type;
  const std::size_t room = envelope.dtype.size() - 1;
  if (name.size() <= room) {
    name.copy(envelope.dtype.data(), room);
  } else {  // Two records may differ only in their last fields.
    cat(name.substr(0, kShownOfLongName), "...", Hash().add(name).value())
        .copy(envelope.dtype.data(), room);
  }
  return envelope;
}

bool fits(const Envelope& sent, const Envelope& wanted) {
  return sent.count == wanted.count && sent.dtype == wanted.dtype &&
         (sent.gpu == kHost) == (wanted.gpu == kHost);
}

std::string contents_of(const Envelope& envelope) {
  return cat(envelope.count, envelope.counts_bytes ? " bytes of " : " of ", envelope.dtype.data(),
             envelope.gpu == kHost ? "" : " on a GPU");
}

bool takes(const Operation& receive, int source, const Envelope& sent) {
  return receive.tag == sent.tag && (receive.peer == source || receive.peer == kAnySource);
}

void note_match(Operation& operation) {
  if (!operation.agreed.exchange(true, std::memory_order_relaxed)) {
    operation.matched_at = Clock::now();
  }
}

}  // namespace

Protocol::Protocol(const GroupContext& group, const HostGroup& host, const Health& health,
                   GpuExecutor& gpu, Complete complete)
    : group_(group),
      health_(health),
      complete_(std::move(complete)),
      links_(group, host, *this),
      gpus_(group, health, gpu, links_, [this](const auto& done) { finish(done, "nccl"); }) {}

void Protocol::post(const OperationPtr& operation) {
  open_.push_back(operation);
  if (operation->kind == Kind::kRecv) return post_receive(operation);
  if (!ending_.empty()) return close(ending_);
  // A small message would count as sent, and be lost.
  const int peer = operation->peer;
  const Inbox* inbox = links_.inbox_of(peer);
  if ((inbox != nullptr && inbox->closed) || health_.has_left(peer)) {
    return fail([&](const Operation& each) { return &each == operation.get(); },
                cat("rank ", group_.job_ranks[peer], " has left"));
  }
  post_send(operation);
}

void Protocol::post_send(const OperationPtr& send) {
  const TensorView& tensor = send->inputs[0];
  if (send->gpu == kHost && tensor.bytes() <= kEagerBytes) {
    return links_.queue(send->peer, {describe(Step::kEager, *send, 0), &tensor, send});
  }
  offered_.emplace(++last_id_, send);
  links_.queue(send->peer, {describe(Step::kOffer, *send, last_id_)});
}

void Protocol::post_receive(const OperationPtr& receive) {
  const auto found = std::ranges::find_if(unexpected_, [&](const Message& message) {
    return takes(*receive, message.source, message.envelope);
  });
  // One that has come whole outlives the job.
  if (found != unexpected_.end() && (ending_.empty() || found->envelope.step == Step::kEager)) {
    const Message message = std::move(*found);
    unexpected_.erase(found);
    return match(receive, message.source, message.envelope, message.payload);
  }
  if (!ending_.empty()) return close(ending_);
  posted_.push_back(receive);
  if (receive->peer != kAnySource) return links_.listen_to(receive->peer);
  for (int peer = 0; peer < group_.topology.size(); ++peer) links_.listen_to(peer);
}

bool Protocol::advance() {
  if (!ending_.empty() || !has_work()) return false;
  // Read first: a rank does its part before it fails, so the links then show that part.
  const bool has_failed = health_.failed();
  bool moved = links_.advance();
  moved |= gpus_.advance();
  if (has_failed) close(health_.cause());
  return has_failed || fail_if_peers_are_gone(moved) || moved;
}

void Protocol::on_frame(int peer, const Envelope& envelope, std::span<const std::byte> payload) {
  switch (envelope.step) {
    case Step::kEager:
    case Step::kOffer:
      break;
    case Step::kData:
      return take_data(peer, envelope.id, payload);
    case Step::kRefuse:
    case Step::kTaken:
    case Step::kAccept:
    case Step::kHasTurn:
      return take_answer(peer, envelope);
    case Step::kLacksTurn:
    case Step::kLaunch:
      return gpus_.take_verdict(peer, envelope, payload);
  }
  const auto found = std::ranges::find_if(
      posted_, [&](const OperationPtr& receive) { return takes(*receive, peer, envelope); });
  if (found == posted_.end()) {
    unexpected_.push_back({peer, envelope, {payload.begin(), payload.end()}});
    return;
  }
  const OperationPtr receive = std::move(*found);
  posted_.erase(found);
  match(receive, peer, envelope, payload);
}

void Protocol::match(const OperationPtr& receive, int source, const Envelope& sent,
                     std::span<const std::byte> payload) {
  receive->peer = source;
  receive->sender = group_.job_ranks[source];
  note_match(*receive);
  const TensorView& tensor = receive->inputs[0];
  Envelope answer = describe(Step::kRefuse, *receive, sent.id);
  if (!fits(sent, answer)) {
    if (sent.step == Step::kOffer) links_.queue(source, {answer});
    return finish_mismatched(receive, sent, answer);
  }
  if (sent.step == Step::kEager) {
    if (!payload.empty()) copy_to_strided(tensor, {0, sent.count}, payload.data());
    return finish(receive, "eager");
  }
  if (receive->gpu != kHost) return gpus_.add_receive(receive, sent, answer);
  const std::span bytes(static_cast<std::byte*>(tensor.data), tensor.bytes());
  const bool taken =
      sent.is_dense && answer.is_dense && links_.try_read(source, sent.address, bytes);
  answer.step = taken ? Step::kTaken : Step::kAccept;
  links_.queue(source, {answer});
  if (taken) return finish(receive, "single_copy");
  arriving_[{source, sent.id}] = {receive};
}

std::byte* Protocol::place_for(int peer, const Envelope& envelope) {
  const auto found = arriving_.find({peer, envelope.id});
  if (envelope.step != Step::kData || found == arriving_.end()) return nullptr;
  const TensorView& tensor = found->second.receive->inputs[0];
  const std::size_t offset = found->second.received * size_of(tensor.dtype);
  return is_dense(tensor) ? static_cast<std::byte*>(tensor.data) + offset : nullptr;
}

void Protocol::take_data(int source, std::uint64_t id, std::span<const std::byte> payload) {
  const auto found = arriving_.find({source, id});
  if (found == arriving_.end()) return;
  auto& [receive, received] = found->second;
  const TensorView& tensor = receive->inputs[0];
  const Range elements{received, payload.size() / size_of(tensor.dtype)};
  if (payload.data() != place_for(source, {.step = Step::kData, .id = id})) {
    copy_to_strided(tensor, elements, payload.data());
  }
  received = elements.end();
  if (received == tensor.count()) finish(arriving_.extract(found).mapped().receive, "chunks");
}

void Protocol::take_answer(int peer, const Envelope& answer) {
  const auto found = offered_.find(answer.id);
  if (found == offered_.end()) return;
  const OperationPtr send = found->second;
  note_match(*send);
  if (answer.step == Step::kHasTurn && !gpus_.answer_turn(send, answer)) return;
  offered_.erase(found);
  if (answer.step == Step::kRefuse) {
    finish_mismatched(send, describe(Step::kOffer, *send, answer.id), answer);
  } else if (answer.step == Step::kTaken) {
    finish(send, "single_copy");
  } else if (answer.step == Step::kAccept) {
    links_.queue(peer, {{.step = Step::kData, .id = answer.id}, send->inputs.data(), send});
  }
}

void Protocol::on_sent(Step step, const OperationPtr& operation) {
  if (step == Step::kLaunch) return gpus_.launch_send();
  note_match(*operation);
  finish(operation, step == Step::kEager ? "eager" : "chunks");
}

void Protocol::finish_mismatched(const OperationPtr& operation, const Envelope& sent,
                                 const Envelope& wanted) {
  const bool sends = operation->kind == Kind::kSend;
  const int own = group_.job_rank();
  const int other = group_.job_ranks[operation->peer];
  operation->error = std::make_exception_ptr(MismatchError(
      cat(operation->label(), ": Mismatched elements: rank ", sends ? own : other, " sent ",
          contents_of(sent), "; rank ", sends ? other : own, " expected ", contents_of(wanted))));
  finish(operation, {});
}

void Protocol::finish(const OperationPtr& operation, std::string_view route) {
  open_.erase(std::ranges::find(open_, operation));
  complete_(operation, route);
}

void Protocol::fail(const std::function<bool(const Operation&)>& is_lost,
                    const std::string& cause) {
  std::erase_if(posted_, [&](const OperationPtr& each) { return is_lost(*each); });
  std::erase_if(offered_, [&](const auto& each) { return is_lost(*each.second); });
  std::erase_if(arriving_, [&](const auto& each) { return is_lost(*each.second.receive); });
  gpus_.forget(is_lost);
  for (const OperationPtr& operation : std::list(open_)) {
    if (!is_lost(*operation)) continue;
    operation->error = std::make_exception_ptr(
        ShutdownError(operation->label() + ": " + shut_down_because(cause)));
    finish(operation, {});
  }
}

// Two ranks go on when a third has left, as the last stages of a pipeline must.
bool Protocol::fail_if_peers_are_gone(bool moved) {
  if (health_.whole() && !links_.has_errors()) return false;
  const std::size_t before = open_.size();
  int peers_left = group_.topology.size() - 1;
  for (const int peer : links_.peers()) {
    const std::string cause = links_.why_gone(peer, health_);
    if (cause.empty()) continue;
    --peers_left;
    links_.drop(peer);
    fail(
        [&](const Operation& each) {
          return each.peer == peer || (each.peer == kAnySource && peers_left == 0);
        },
        cause);
  }
  const bool stands_still = !moved && !open_.empty() && !health_.whole();
  stands_still_since_ = stands_still ? std::min(stands_still_since_, Clock::now()) : kNever;
  if (stands_still && Clock::now() - stands_still_since_ > std::max(kStalledAfterLeave, timeout_)) {
    close(health_.cause());
  }
  return open_.size() < before;
}

void Protocol::close(const std::string& cause) {
  if (ending_.empty()) ending_ = cause;
  links_.close();
  fail([](const Operation& /*each*/) { return true; }, ending_);
}

}  // namespace ringfuse::p2p

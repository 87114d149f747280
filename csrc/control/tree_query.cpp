#include "control/tree_query.h"

#include <utility>

#include "core/bytes.h"

namespace ringfuse {
namespace {

struct Envelope {
  enum class Kind : std::uint32_t { kAlert, kQuestion, kAnswer };

  Kind kind;
  int sender;
  std::uint64_t question;
};

std::string mail_of(Envelope envelope, std::string_view body = {}) {
  std::string mail;
  append_record(mail, envelope);
  return mail.append(body);
}

}  // namespace

TreeQuery::TreeQuery(ControlPlane& control, Mailbox box, int rank, int size,
                     std::function<std::string()> answer, std::function<void()> on_alert)
    : control_(control),
      box_(box),
      rank_(rank),
      size_(size),
      answer_(std::move(answer)),
      on_alert_(std::move(on_alert)) {
  control_.receive_mail(box_, [this](std::string_view mail) { read(mail); });
}

void TreeQuery::alert() {
  if (rank_ == 0) return on_alert_();
  control_.mail_to(0, box_, mail_of({Envelope::Kind::kAlert, rank_, 0}));
}

TreeQuery::Answers TreeQuery::ask(TimePoint deadline) {
  std::string own = answer_();
  std::unique_lock lock(mutex_);
  answers_.resize(size_);
  answers_[rank_] = std::move(own);
  awaited_ = answers_.size() - 1;
  control_.mail_all(box_, mail_of({Envelope::Kind::kQuestion, rank_, question_}));
  answered_.wait_until(lock, deadline, [&] { return awaited_ == 0 || cancelled_; });
  ++question_;  // Late answers are dropped.
  return std::exchange(answers_, {});
}

void TreeQuery::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  answered_.notify_all();
}

void TreeQuery::read(std::string_view mail) {
  const auto envelope = take_record<Envelope>(mail);
  if (envelope.kind == Envelope::Kind::kAlert) {
    on_alert_();
  } else if (envelope.kind == Envelope::Kind::kQuestion) {
    control_.mail_to(envelope.sender, box_,
                     mail_of({Envelope::Kind::kAnswer, rank_, envelope.question}, answer_()));
  } else if (const std::lock_guard lock(mutex_); envelope.question == question_) {
    answers_[envelope.sender] = mail;
    if (--awaited_ == 0) answered_.notify_all();
  }
}

}  // namespace ringfuse

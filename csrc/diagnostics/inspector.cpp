// The caller is in python/ringfuse/_inspection.py. It sends nothing, and gets an account a line.
#include "diagnostics/inspector.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>

#include "core/thread.h"
#include "diagnostics/diagnosis.h"
#include "diagnostics/failure_record.h"
#include "net/local_socket.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

using namespace std::chrono_literals;

constexpr Duration kAnswerLimit = 2s;
constexpr Duration kGapForCaller = 500ms;
constexpr Duration kWaitForLastWords = 100ms;
constexpr timeval kSendLimit{2, 0};

}  // namespace

Inspector::Inspector(Witness& witness, const Settings& settings)
    : witness_(witness),
      settings_(settings),
      log_{settings.log_level, witness.identity().rank},
      alarm_(eventfd(0, EFD_CLOEXEC)) {
  if (!alarm_) throw Error(with_errno("cannot create an eventfd"));
  const Account& self = witness.identity();
  try {
    door_ = listen_locally(cat("ringfuse-inspect/", self.job, '/', self.rank, '/', self.pid));
  } catch (const Error& error) {
    log_(LogLevel::kWarning, "`ringfuse inspect` will not find this rank: ", error.what());
  }
}

void Inspector::start(ControlPlane& control) {
  const auto answer = [this, &control] {
    Account account = witness_.testify();
    for (const auto& [rank, stopped] : control.neighbours()) {
      account.neighbours.push_back(rank);
      if (stopped) account.stopped_neighbours.push_back(rank);
    }
    return account.to_json();
  };
  const Account& self = witness_.identity();
  {
    const std::lock_guard lock(interview_mutex_);
    survey_.emplace(control, Mailbox::kInspection, self.rank, self.size, answer, nullptr);
  }
  last_words_.emplace(control);
  thread_ = start_thread("ringfuse-insp", [this] { serve(); });
}

void Inspector::stop() {
  std::call_once(stopped_, [&] {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      stop_asked_.notify_all();
    }
    if (survey_) survey_->cancel();
    eventfd_write(alarm_.get(), 1);
    if (thread_.joinable()) thread_.join();
    report_if_owed();
    if (last_words_) last_words_->stop();
    door_ = FileDescriptor();
    witness_.dismiss();
    const std::lock_guard lock(interview_mutex_);
    survey_.reset();
  });
}

std::vector<Account> Inspector::interview(Duration gap) {
  const std::lock_guard interviewing(interview_mutex_);
  std::vector<Account> accounts;
  if (!survey_) return accounts;
  survey_->ask(Clock::now() + kAnswerLimit);
  {
    std::unique_lock lock(mutex_);
    if (stop_asked_.wait_for(lock, gap, [&] { return stopping_.load(); })) return accounts;
  }
  for (const std::optional<std::string>& answer : survey_->ask(Clock::now() + kAnswerLimit)) {
    if (answer) accounts.push_back(Account::from_json(*answer));
  }
  return accounts;
}

void Inspector::note_ending(const std::string& cause) {
  witness_.note_ending(cause);
  report_owed_ = true;
  eventfd_write(alarm_.get(), 1);
}

std::string Inspector::post_mortem(const std::string& cause) {
  if (settings_.elastic) return cause;  // It goes on, and its recovery comes first.
  Account own = witness_.account();
  last_words_->say(own);
  std::vector<Account> accounts = last_words_->hear(Clock::now() + kWaitForLastWords);
  own.ending = cause;
  accounts.insert(accounts.begin(), std::move(own));
  std::string text = diagnose_ending(accounts);
  if (settings_.failure_records.empty()) return text;
  return cat(text, ". See `ringfuse inspect ", witness_.identity().job, '`');
}

void Inspector::serve() {
  std::array watched{pollfd{alarm_.get(), POLLIN, 0}, pollfd{door_.get(), POLLIN, 0}};
  while (!stopping_) {
    if (!wait_for_sockets(watched, kNever)) continue;
    eventfd_t rings = 0;
    if (watched[0].revents != 0) eventfd_read(alarm_.get(), &rings);
    report_if_owed();
    if (watched[1].revents != 0) answer_caller();
  }
}

void Inspector::answer_caller() {
  const FileDescriptor caller(accept4(door_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!caller) return std::this_thread::sleep_for(kGapForCaller);  // It may be out of descriptors.
  if (!peer_is_same_user(caller.get())) return;
  setsockopt(caller.get(), SOL_SOCKET, SO_SNDTIMEO, &kSendLimit, sizeof kSendLimit);
  std::string lines;
  for (const Account& account : interview(kGapForCaller)) lines += account.to_json() + '\n';
  send_all(caller, std::as_bytes(std::span(lines)));
}

void Inspector::report_if_owed() {
  if (!report_owed_.exchange(false)) return;
  const Account own = witness_.account();
  if (!settings_.elastic) last_words_->say(own);
  if (settings_.failure_records.empty()) return;
  try {
    const std::string path = save_failure_record(settings_.failure_records, own);
    log_(LogLevel::kInfo, "saved its recent operations in ", path);
    // They did not know that they made the job fail.
    for (const Account& other : last_words_->hear(Clock::now())) {
      if (other.left) save_failure_record(settings_.failure_records, other);
    }
  } catch (const std::exception& error) {
    log_(LogLevel::kWarning, "cannot save the record of this failure: ", error.what());
  }
}

}  // namespace ringfuse

#include "engine/executor.h"

#include <sched.h>

#include <chrono>
#include <utility>

#include "host/host_copy.h"

namespace shmem {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kBriefWait = 20us;  // with the GIL, and without polling anything else
constexpr auto kLongWait = 2ms;
constexpr int kPollsPerLook = 16;  // at the clock

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool is_waiting(Outcome outcome) { return outcome != Outcome::kDone && outcome < Outcome::kNeedsPython; }

}  // namespace

class Executor::Running {
 public:
  explicit Running(Executor& executor) : executor_(executor) { executor.running_ = true; }
  ~Running() {
    executor_.lock();
    executor_.running_ = executor_.last_poll = false;
  }

 private:
  Executor& executor_;
};

void Executor::start(std::shared_ptr<Program> program, uint16_t first_flags, uintptr_t on, bool is_captured,
                     Held held) {
  if (program_) throw std::logic_error("an earlier program of this team is unfinished");
  if (device && !is_captured) device->precede(on);
  program_ = std::move(program);
  held_ = std::move(held);
  flags = first_flags;
  stream = home = on;
  captured = is_captured;
  go_to(0);
  if (!verdicts || !verdicts->revoked) return;
  // The verdict will fail, and nothing may be packed for it: MPI may still be sending an earlier call's data.
  const auto& steps = program_->steps;
  const auto verdict = std::find_if(steps.begin(), steps.end(), [](const auto& step) { return step->is_verdict(); });
  if (verdict != steps.end()) go_to(verdict - steps.begin());
}

Outcome Executor::advance(bool patient) {
  const Outcome outcome = wait(patient);
  if (outcome == Outcome::kDone)
    stop();
  else if (outcome != Outcome::kCallsBack)
    hold();  // Python must see that kernels are queued, to end their waits for a rank that has left
  return outcome;
}

Outcome Executor::wait(bool patient) {
  const Running running(*this);
  // A long wait must keep MPI going, and leaves the requests of other teams to the worker thread.
  const Clock::duration patience = patient && comm_ ? Clock::duration(kLongWait) : kBriefWait;
  Clock::time_point since;
  for (int idle = 0;;) {
    const uint64_t before = progress_;
    const Outcome outcome = run_steps();
    if (!is_waiting(outcome) || (last_poll && progress_ == before)) return outcome;
    if (progress_ != before) {
      idle = 0, since = {}, last_poll = false;
      continue;
    }
    if (crowded_ || ++idle % kPollsPerLook == 0) {
      const Clock::time_point now = Clock::now();
      if (since == Clock::time_point{}) since = now;
      last_poll = now - since > patience;
      if (now - since > kBriefWait && !last_poll) {
        unlock();
        comm_->make_progress();
      }
    }
    if (crowded_)
      sched_yield();
    else
      relax();
  }
}

Outcome Executor::run_steps() {
  for (; next_ < program_->steps.size(); go_to(next_ + 1), moved()) {
    if (!background_.empty()) background_outcome_ = run_background();
    const Outcome outcome = program_->steps[next_]->advance(*this, !std::exchange(begun_, true));
    if (outcome != Outcome::kDone) return outcome;
  }
  return Outcome::kDone;
}

Outcome Executor::run_background() {
  const uintptr_t foreground = std::exchange(stream, high_);
  Outcome outcome = Outcome::kDone;
  while (!background_.empty() && outcome == Outcome::kDone) {
    Begun& begun = background_.front();
    if (begun.phase == Begun::kDraining) {
      if (reached(begun.mark))
        background_.pop_front(), moved();
      else
        outcome = Outcome::kWaitsForDevice;
      continue;
    }
    const bool first = std::exchange(begun.phase, Begun::kRunning) == Begun::kQueued;
    if (first) block(begun.mark, high_);
    outcome = begun.step->advance(*this, first);
    if (outcome == Outcome::kNeedsPython) throw std::logic_error("the ranks of a node disagree after the verdict");
    if (outcome == Outcome::kDone) begun = {begun.step, mark(high_, true), Begun::kDraining};
  }
  stream = foreground;
  return outcome;
}

void Executor::hold() {
  if (!device || captured || !std::exchange(unheld_, false)) return;
  if (!background_.empty()) device->hold(high_, held_);
  device->hold(stream, held_);
  unheld_ = !background_.empty();
}

void Executor::replace(const std::shared_ptr<Program>& program) {
  program->places = program_->places;
  program_ = program;
  go_to(0);
}

void Executor::stop() {
  if (!program_) return;
  if (device && !captured && !unheld_) device->reap();
  hold();
  program_.reset();
  const Held dropped = std::move(held_);  // last, since that can run any Python code
}

std::vector<int> Executor::missing() {
  std::vector<int> ranks;
  program_->steps[next_]->missing(*this, ranks);
  if (!background_.empty() && background_.front().phase == Begun::kRunning)
    background_.front().step->missing(*this, ranks);
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

std::vector<uintptr_t> Executor::addresses() const {
  std::vector<uintptr_t> all;
  for (const Place& place : program_->places) all.push_back(uintptr_t(place.address));
  return all;
}

bool Executor::is_settled() {
  if (running_ || (verdicts && !verdicts->is_settled())) return false;
  if (!background_.empty() && !background_.front().step->is_settled()) return false;
  return !program_ || next_ == program_->steps.size() || program_->steps[next_]->is_settled();
}

void Executor::copy(const std::vector<Move>& moves, bool engines, uintptr_t on) {
  if (device) {
    device->copy(moves, engines, on);
    return queued();
  }
  for (const Move& move : moves)
    if (move.bytes >= kLongWork) unlock();
  host_copy(moves);
}

Executor::Mark Executor::mark(uintptr_t on, bool may_be_idle) {
  if (!device || (may_be_idle && device->is_idle(on))) return kReached;
  if (spare_marks_.empty()) {
    markers_.push_back(device->new_marker());
    spare_marks_.push_back(markers_.size() - 1);
  }
  const Mark mark = spare_marks_.back();
  spare_marks_.pop_back();
  markers_[mark]->record(on);
  return mark;
}

bool Executor::reached(Mark& mark) {
  if (mark != kReached && markers_[mark]->done()) forget(std::exchange(mark, kReached));
  return mark == kReached;
}

void Executor::block(Mark mark, uintptr_t on) {
  if (mark == kReached) return;
  markers_[mark]->block(on);
  forget(mark);
}

void Executor::unlock() {
  if (!unlocked_) unlocked_.emplace();
}

}  // namespace shmem

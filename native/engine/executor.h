// The one loop that runs programs. A program is a list of steps on numbered arrays, to which a call gives addresses.
//
// No step blocks. The executor polls the current one for a while, and then returns to Python, which checks deadlines,
// notices and Ctrl-C, and comes back. Python also gets whatever needs words or another library.
#pragma once

#include <deque>
#include <optional>

#include "engine/device.h"
#include "engine/verdicts.h"

namespace shmem {

// As in shmem/_engine/driver.py.
enum class Outcome { kDone, kWaitsForDevice, kWaitsForPeers, kWaitsForVerdict, kNeedsPython, kCallsBack };

// Where an array begins: for the backend's copies, and for the host and MPI.
struct Place {
  char *address, *pointer;
};

// A position in one of a program's arrays.
struct Position {
  int array;
  int64_t offset;
};

class Executor;

// A step keeps its own progress, since a team runs one program at a time.
struct Step {
  virtual ~Step() = default;
  // Does what can be done now, on `executor.stream`. `first` begins it anew.
  virtual Outcome advance(Executor& executor, bool first) = 0;
  // Adds the ranks that it is waiting for.
  virtual void missing(Executor&, std::vector<int>&) {}
  // Whether MPI has finished with a step that was given up.
  virtual bool is_settled() { return true; }
  virtual bool is_verdict() const { return false; }
};

struct Program {
  std::vector<std::shared_ptr<Step>> steps;
  std::vector<Place> places;  // by array
  Signature signature;
};

class Executor {
 public:
  using Mark = int;
  static constexpr Mark kReached = -1;

  // `device` is null on the host, and `verdicts` where all ranks are direct. `comm` is given if any thread may call
  // MPI. `high` and `side` are streams. `crowded` says that ranks share cores.
  Executor(std::shared_ptr<Device> device, std::shared_ptr<Verdicts> verdicts, std::optional<Communicator> comm,
           uintptr_t high, uintptr_t side, bool crowded)
      : device(std::move(device)),
        verdicts(std::move(verdicts)),
        side(side),
        comm_(comm),
        high_(high),
        crowded_(crowded) {}

  // `flags` are those of the first exchange. Unless `captured`, the run follows the team's earlier work on any stream.
  void start(std::shared_ptr<Program> program, uint16_t flags, uintptr_t stream, bool captured, Held held);
  // Runs until the end, a step that needs Python, or a wait that lasts. A `patient` caller has nothing else to do.
  Outcome advance(bool patient);
  // Once Python has done a step: the step to go on with.
  void go_to(size_t step) { next_ = step, begun_ = false; }
  // Goes on with the steps of another program, on the same arrays. The caller keeps that alive.
  void replace(const std::shared_ptr<Program>& program);
  // Ends the run. After an error that leaves MPI or peers at work on its arrays, it must not be ended.
  void stop();
  // Holds the run's objects for what it has queued so far.
  void hold();

  size_t position() const { return next_; }
  uint64_t progress() const { return progress_; }  // changes whenever anything was done
  bool is_running() const { return running_; }
  std::vector<int> missing();
  std::vector<uintptr_t> addresses() const;  // by array
  bool is_settled();

  // For the steps

  char* address(Position at) const { return program_->places[at.array].address + at.offset; }
  char* pointer(Position at) const { return program_->places[at.array].pointer + at.offset; }
  const Signature& signature() const { return program_->signature; }
  void copy(const std::vector<Move>& moves, bool engines, uintptr_t on);
  void queued() { unheld_ = true; }
  void moved() { ++progress_; }
  // Marks the end of the work now on a stream. `reached` gives the mark up once it is true.
  Mark mark(uintptr_t on, bool may_be_idle);
  bool reached(Mark& mark);
  // Later work on the stream waits for the mark, which is given up.
  void block(Mark mark, uintptr_t on);
  void forget(Mark mark) { spare_marks_.push_back(mark); }
  // The GIL is given up for long work, and for a wait.
  void unlock();
  void lock() { unlocked_.reset(); }
  // Runs the step beside the following ones, on the high-priority stream, after those that were begun before it.
  void begin(Step& step) { background_.push_back({&step, mark(stream, false)}); }
  // Waits until only so many of those are left.
  Outcome finish(size_t left) const { return background_.size() <= left ? Outcome::kDone : background_outcome_; }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<Verdicts> verdicts;
  const uintptr_t side;
  uintptr_t stream = 0, home = 0;  // that of the current step, and that of the call
  uint16_t flags = 0;
  bool captured = false;
  bool last_poll = false;  // before the return to Python

 private:
  struct Begun {
    Step* step;
    Mark mark;
    enum { kQueued, kRunning, kDraining } phase = kQueued;
  };
  class Running;

  Outcome run_steps();
  Outcome run_background();
  Outcome wait(bool patient);

  const std::optional<Communicator> comm_;
  const uintptr_t high_;
  const bool crowded_;
  std::shared_ptr<Program> program_;
  Held held_;
  size_t next_ = 0;
  uint64_t progress_ = 0;
  bool begun_ = false, unheld_ = false, running_ = false;
  std::deque<Begun> background_;
  Outcome background_outcome_ = Outcome::kWaitsForDevice;
  std::vector<std::unique_ptr<Marker>> markers_;
  std::vector<Mark> spare_marks_;
  std::optional<nb::gil_scoped_release> unlocked_;
};

// Below this, giving up the GIL would cost more than the work.
constexpr int64_t kLongWork = 256 << 10;

}  // namespace shmem

// What the executor needs of a GPU. shmem._gpu implements it.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <memory>

#include "common/exchange.h"

namespace shmem {

namespace nb = nanobind;

// An event.
struct Marker {
  virtual ~Marker() = default;
  virtual void record(uintptr_t stream) = 0;
  virtual void block(uintptr_t stream) const = 0;  // later work on the stream waits for this event
  virtual bool done() const = 0;
};

// A kernel that was compiled at run time, and its grid.
struct Kernel {
  uintptr_t function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  bool early;  // it waits for its forerunner itself, if it was compiled for a GPU that can
};

// A stream's owner, which keeps its address from being reused, and the objects that work on it uses.
using Held = std::array<nb::object, 4>;

// One team's use of a device. Only `hold` and `reap` need the GIL.
struct Device {
  virtual ~Device() = default;
  // With `engines`, through the copy engines where those suit: across the bus, or beside MPI's own copies.
  virtual void copy(const std::vector<Move>& moves, bool engines, uintptr_t stream) = 0;
  virtual void fold(Reduction reduction, char* out, const std::vector<const char*>& sources, int64_t bytes,
                    uintptr_t stream) = 0;
  virtual void launch(const Kernel& kernel, std::vector<void*>& arguments, uintptr_t stream) = 0;
  virtual std::unique_ptr<Marker> new_marker() = 0;
  virtual bool is_idle(uintptr_t stream) = 0;

  // Keeps the objects until the work now on the stream is done, and makes that work the team's latest.
  virtual void hold(uintptr_t stream, const Held& objects) = 0;
  // Orders the stream after the team's latest work.
  virtual void precede(uintptr_t stream) = 0;
  // Lets go of whatever is done. True if that was everything.
  virtual bool reap() = 0;
};

// A direct route whose exchanges are kernels.
struct QueuedChannel {
  virtual ~QueuedChannel() = default;
  virtual void start(const Exchange& exchange, uintptr_t stream, bool captured) = 0;
  // Once an exchange with kAwaited is over.
  virtual bool has_succeeded() const = 0;
};

}  // namespace shmem

// Devices, streams and events, with every runtime call checked.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <deque>
#include <memory>

#include "engine/device.h"
#include "gpu/names.h"

namespace shmem {

int device_count();
int runtime_version();
nb::dict device_properties(int device);
std::pair<size_t, size_t> memory_info(int device);  // free, total
void synchronize_device(int device);
bool is_idle(int device, uintptr_t stream);
bool is_capturing(int device, uintptr_t stream);

uint64_t capture_number(int device, uintptr_t stream);  // of a capturing stream: it tells the graphs apart

// Tells when the graph that a stream is capturing is gone, with all its instances and their replays.
// On HIP it never says so: older versions have no user objects.
class GraphLife {
 public:
  GraphLife(int device, uintptr_t stream);
  bool ended() const { return *ended_; }

 private:
  using Flag = std::shared_ptr<std::atomic<bool>>;
  Flag ended_ = std::make_shared<std::atomic<bool>>(false);
};

class Stream {
 public:
  Stream(int device, int priority, bool non_blocking);
  Stream(const Stream&) = delete;
  ~Stream();

  uintptr_t ptr() const { return reinterpret_cast<uintptr_t>(stream_); }
  int priority() const;

 private:
  int device_;
  hipStream_t stream_;
};

class Event : public Marker {
 public:
  explicit Event(int device, bool timing = false, bool blocking = false);
  Event(const Event&) = delete;
  ~Event() override;

  void record(uintptr_t stream) override;
  void block(uintptr_t stream) const override;
  bool done() const override;
  double seconds_until(const Event& later) const;

 private:
  int device_;
  hipEvent_t event_;
};

// Queues work on a device, and keeps Python objects alive until the work that uses them has run.
class Gpu : public Device {
 public:
  explicit Gpu(int device) : device_(device) {}
  Gpu(const Gpu&) = delete;

  void copy(const std::vector<Move>& moves, bool engines, uintptr_t stream) override;
  void fold(Reduction reduction, char* out, const std::vector<const char*>& sources, int64_t bytes,
            uintptr_t stream) override;
  void launch(const Kernel& kernel, std::vector<void*>& arguments, uintptr_t stream) override;
  std::unique_ptr<Marker> new_marker() override { return std::make_unique<Event>(device_); }
  bool is_idle(uintptr_t stream) override { return shmem::is_idle(device_, stream); }
  void hold(uintptr_t stream, const Held& objects) override;
  void precede(uintptr_t stream) override;
  bool reap() override;

 private:
  struct Hold {
    std::unique_ptr<Event> event;
    uintptr_t stream;
    Held objects;
  };

  int device_;
  std::deque<Hold> holds_;
  std::vector<std::unique_ptr<Event>> spare_;
};

}  // namespace shmem

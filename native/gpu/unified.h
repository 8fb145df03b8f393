// GPU memory of every kind, and the kernels that fill, copy and fold it.
#pragma once

#include <string>
#include <vector>

#include "common/reduction.h"

namespace shmem {

// Memory that the device can address, released with this object.
class Memory {
 public:
  // shmem._device.backends.gpu.Origin gives the first four the same numbers.
  enum Origin { kDevice, kPinned, kManaged, kExportable, kImported, kRegistered };

  Memory(int device, Origin origin, int64_t bytes);   // allocates
  Memory(int device, const std::string& handle);      // imports what another process exported
  Memory(int device, uintptr_t host, int64_t bytes);  // registers host memory
  Memory(const Memory&) = delete;
  ~Memory() { release(); }

  void release() noexcept;
  std::string export_handle() const;
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }

 private:
  int device_;
  Origin origin_;
  void* data_ = nullptr;
};

// "device", "pinned", "managed" or "host", and the address under which kernels reach it (0: they cannot).
std::pair<std::string, uintptr_t> locate(int device, uintptr_t address);

// Lets an AMD device cache pageable memory that it uses in place. Nothing to do on NVIDIA.
void advise_coarse_grain(int device, uintptr_t address, int64_t bytes);

void fill(int device, Region to, int byte, int64_t bytes, uintptr_t stream);
void copy(int device, const std::vector<Move>& moves, uintptr_t stream);

// Like `copy`, but contiguous bytes may go through the runtime, which has copy engines and can read pageable memory.
// A single such move always does.
void transfer(int device, const std::vector<Move>& moves, uintptr_t stream);

// Folds two or more sources in their order. `out` may be one of the first two.
void fold(int device, Reduction reduction, char* out, const std::vector<const char*>& sources, int64_t bytes,
          uintptr_t stream);

void load_memory_kernels();

}  // namespace shmem

// Which addresses are symmetric, and where peers find them. One per world, guarded by the GIL.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace shmem {

// One heap segment. A seat is a rank's number among those of its world that map each other;
// 0 stands for a seat that does not share this segment.
struct Placement {
  uintptr_t base;
  std::vector<uintptr_t> here;   // that seat's segment, in this process
  std::vector<uintptr_t> there;  // this rank's segment, in that seat's process
};

class Atlas {
 public:
  struct Entry {
    uintptr_t start;
    int64_t bytes;         // reserved on every rank
    int64_t common_bytes;  // from the start, those that hold the same elements on every rank
    int64_t team;
    bool direct_atomics;
    std::shared_ptr<Placement> placement;
    int64_t carving = 0;  // not 0 if the allocation holds several arrays: it tells such allocations apart
  };

  void add(const Entry& entry) { entries_[entry.start] = entry; }
  void set_carved(uintptr_t start) { entries_.at(start).carving = ++carvings_; }
  void remove(uintptr_t start) { entries_.erase(start); }

  // The allocation that holds all of [address, address + bytes), if any.
  const Entry* find(uintptr_t address, int64_t bytes) const {
    auto after = entries_.upper_bound(address);
    if (after == entries_.begin()) return nullptr;
    const Entry& entry = (--after)->second;
    return address + bytes <= entry.start + entry.bytes ? &entry : nullptr;
  }

 private:
  std::map<uintptr_t, Entry> entries_;
  int64_t carvings_ = 0;
};

}  // namespace shmem

// A schedule compiled for the direct route, and what both kinds of channel do with it.
#pragma once

#include <algorithm>
#include <vector>

#include "common/atlas.h"
#include "common/protocol.h"

namespace shmem {

struct Exchange {
  Call call{};
  std::vector<Traffic> traffic;  // by place in the channel
  uint16_t flags = 0;            // those that the schedule implies
  bool counted = false;          // the signature does not fix the bytes, so the verdict needs the balance
  int box_count = 0;
  int flat_blocks = 0;  // unless 0, the widest grid for a kernel that only stores contiguous blocks

  // Takes the signature and flags of a call.
  void sign(uint16_t op, uint64_t dtype, int64_t count, int64_t argument, uint16_t call_flags) {
    call.envelope = {0, op, uint16_t(flags | call_flags), dtype, count, argument, call.envelope.balance, 0, 0, 0, 0};
  }
  void bind(char* dst, char* src) {
    call.dst = dst;
    call.src = src;
  }
};

// The ranks of a team that share a channel. A rank's place is its index here.
struct Roster {
  Geometry geometry;
  std::vector<int> ranks;  // in the team
  std::vector<int> seats;  // in the atlas
  std::shared_ptr<Atlas> atlas;

  // Copies the traffic, and adds the address at which each peer reaches our destination.
  void route(const Exchange& exchange, Traffic* traffic) const {
    const Call& call = exchange.call;
    const Atlas::Entry* entry = call.envelope.flags & kBounces ? nullptr : atlas->find(uintptr_t(call.dst), 1);
    for (int j = 0; j < geometry.size; ++j) {
      traffic[j] = exchange.traffic[j];
      if (const uintptr_t there = entry ? entry->placement->there[seats[j]] : 0)
        traffic[j].address =
            there + (uintptr_t(call.dst) - entry->placement->base) + (call.boxes ? 0 : traffic[j].recv_start);
    }
  }
};

// Copies for a channel whose handshake runs on the host.
struct Mover {
  virtual ~Mover() = default;
  virtual void start(const std::vector<Move>& moves) = 0;
  virtual bool done() = 0;
};

enum Status { kDone, kWaiting, kFailed };

}  // namespace shmem

// The handshake and the flow of data between ranks that map each other's memory, as far as the
// host and the kernel share it. docs/architecture.md describes the protocol.
#pragma once

#include "common/reduction.h"
#include "common/shape.h"

namespace shmem {

enum Flag : uint16_t {
  kBad = 1,               // this rank's arguments were refused
  kAsks = 2,              // this rank needs the others' counts before it can receive
  kContinues = 4,         // a later exchange of a call: skipped if the call has failed
  kAwaited = 8,           // the host reads this verdict itself, so the kernel keeps no fault for later
  kBounces = 16,          // peers must not write into the destination themselves
  kStreaming = 32,        // part of a transfer too large for the cache
  kAmongNeighbours = 64,  // only neighbours shake hands, pair by pair
  kRevokes = 128,         // the sender has met an error, and joins no exchange until the team is restored
  kOutOfMemory = 256,     // with kBad: the cause is no argument
  kOtherCause = 512,      // likewise
  kTagged = 1024,         // `argument` has a tag mixed in, which names the call whose derivative this is
  kAbsent = 2048,         // never sent: in a report, this rank had not come when another revoked
  kLeaves = 4096,         // over MPI: the sender will make no more calls
  kDiffers = 8192,        // over MPI: two ranks have different signatures
  kFollowed = 16384,      // among neighbours: the call has a further exchange, and only its last fails over a dispute
  kOfHalo = 32768,        // its boxes may come as tiles, and on a GPU never ride behind the envelope
};

// What a rank writes into each peer's mailbox to open an exchange: one cache line, followed by
// the payload if that is small. Only the sender ever writes it. Kernels send it as device_mailbox.h says.
struct alignas(16) Envelope {
  uint32_t sequence;  // written last; compared for equality only, so it may wrap
  uint16_t op;
  uint16_t flags;
  uint64_t dtype;
  int64_t count;
  int64_t argument;
  uint64_t balance;    // sums to zero over the ranks when every pair agrees on its bytes
  int64_t sent;        // bytes for the reader
  uintptr_t address;   // where the reader is to write, in its own address space; 0: into scratch
  uint32_t delivered;  // chunks that have reached the reader in this exchange
  uint32_t taken;      // chunks from the reader that have left the sender's scratch
};
static_assert(sizeof(Envelope) == 64);
constexpr int64_t kSlotHeaderBytes = 2 * sizeof(Envelope);  // room for either form

// A peer's envelope as a report on a failed exchange shows it.
struct Heard {
  Envelope envelope;
  int64_t expected;  // the bytes that this rank was to receive from that peer
};

// What passes between this rank and one peer: one run of bytes each way.
struct Traffic {
  int64_t send_start, send_bytes, recv_start, recv_bytes;  // with boxes, a start is the index of the first box
  uintptr_t address;                                       // becomes Envelope::address
};

// A strided part of an array. The boxes of one peer follow each other in a table.
struct Box {
  int64_t bytes;
  Shape here, there;  // `there` is for sends: where the box lands in the peer's destination
};

// Part of a box that is sent: planes of `rows` runs, with offsets and steps in bytes on both sides.
struct alignas(16) Tile {
  int64_t to, from;
  int32_t to_row, to_plane, from_row, from_plane;
  uint32_t run, rows, bytes;
  uint16_t word;   // divides the offsets, the steps and the run
  uint16_t place;  // of the peer
};
static_assert(sizeof(Tile) == 48);

// The moves between this rank's array and another place, one for each box. The default is none.
struct Moves {
  enum Kind { kPack, kUnpack, kStore } kind = kPack;
  const Box* box = nullptr;  // the next one, or null: all bytes lie in `here`
  Region here{}, other{};    // with boxes, `here.start` counts from the start of `box`
  int64_t left = 0;

  SHMEM_ANYWHERE Move next() {
    Region mine = here, theirs = other;
    int64_t bytes = left;
    if (box) {
      while (mine.start >= box->bytes) mine.start -= (box++)->bytes;
      mine.shape = &box->here;
      if (kind == kStore) theirs = {other.base, &box->there, 0};
      bytes = smaller((box++)->bytes - mine.start, left);
      here.start = 0;
      other.start += bytes;
    }
    left -= bytes;
    return kind == kUnpack ? Move{mine, theirs, bytes} : Move{theirs, mine, bytes};
  }

  template <class Copy>
  SHMEM_ANYWHERE void each(Copy copy) {
    while (left > 0) copy(next());
  }
};

// The part of an exchange that is the same for all peers.
struct Call {
  Envelope envelope;
  char *src, *dst;
  const Box* boxes;     // or null: all traffic lies in `src_shape` and `dst_shape`
  Reduction reduction;  // if set, all peers' bytes are folded into one place. The arrays are then contiguous
  Shape src_shape, dst_shape;
  const Tile* tiles;  // or null. For a kernel: the sends once more, as they are stored into destinations
  int64_t tile_count;

  SHMEM_ANYWHERE Region source(const Traffic& t) const { return {src, &src_shape, t.send_start}; }
  SHMEM_ANYWHERE Region destination(const Traffic& t) const { return {dst, &dst_shape, t.recv_start}; }

  // Gathers `bytes` of what goes to a peer, from position `at` on.
  SHMEM_ANYWHERE Moves pack(const Traffic& t, int64_t at, int64_t bytes, Region to) const {
    return moves(Moves::kPack, source(t), at, to, bytes);
  }

  // Scatters `bytes` of what comes from a peer, from position `at` on.
  SHMEM_ANYWHERE Moves unpack(const Traffic& t, int64_t at, int64_t bytes, Region from) const {
    return moves(Moves::kUnpack, destination(t), at, from, bytes);
  }

  // Writes all that goes to a peer at the address that it published or, with address 0, to this rank itself.
  SHMEM_ANYWHERE Moves store(const Traffic& t, uintptr_t address) const {
    const Region to = address ? Region{reinterpret_cast<char*>(address), nullptr, 0} : destination(t);
    return moves(Moves::kStore, source(t), 0, to, t.send_bytes);
  }

 private:
  SHMEM_ANYWHERE Moves moves(Moves::Kind kind, Region here, int64_t at, Region other, int64_t bytes) const {
    return {kind,
            boxes ? boxes + here.start : nullptr,
            {here.base, here.shape, boxes ? at : here.start + at},
            other,
            bytes};
  }
};

// Where things lie in each rank's mailbox and scratch. Both are doubled: a rank can be one exchange
// ahead of a peer, and fills one chunk while the peer drains the other. Exchanges among neighbours
// have slots of their own, and each pair numbers them.
struct Geometry {
  int rank, size;
  int64_t inline_bytes, chunk_bytes;
  int64_t payload_bytes;  // the room behind an envelope, of which an exchange may use less

  SHMEM_ANYWHERE int64_t slot_bytes() const { return (kSlotHeaderBytes + payload_bytes + 127) & ~127; }
  SHMEM_ANYWHERE int64_t mailbox_bytes() const { return 4 * size * slot_bytes(); }
  SHMEM_ANYWHERE int64_t scratch_bytes() const { return 2 * size * chunk_bytes; }

  SHMEM_ANYWHERE Envelope* slot(char* mailbox, uint32_t sequence, int sender, bool among_neighbours) const {
    return reinterpret_cast<Envelope*>(mailbox + (4 * sender + 2 * among_neighbours + (sequence & 1)) * slot_bytes());
  }
  SHMEM_ANYWHERE Region chunk(char* scratch, int sender, int64_t k) const {
    return {scratch + (2 * sender + (k & 1)) * chunk_bytes, nullptr, 0};
  }
  SHMEM_ANYWHERE int64_t chunk_size(int64_t bytes, int64_t k) const {
    return smaller(chunk_bytes, bytes - k * chunk_bytes);
  }
  // How many deliveries `bytes` take to reach a receiver that published `address`.
  SHMEM_ANYWHERE int64_t deliveries(int64_t bytes, uintptr_t address) const {
    return bytes <= inline_bytes ? 0 : address ? 1 : pieces(bytes, chunk_bytes);
  }
};

SHMEM_ANYWHERE bool same_call(const Envelope& a, const Envelope& b) {
  return a.op == b.op && a.dtype == b.dtype && a.count == b.count && a.argument == b.argument;
}

// For a call among neighbours. A neighbour that has not come to it is known by its envelope to the team.
SHMEM_ANYWHERE bool pair_agrees(const Envelope& theirs, const Envelope& ours) {
  return (theirs.flags & kAmongNeighbours) && same_call(theirs, ours);
}

// Makes the envelope agree only with those that have the same tag. 0 is no tag.
inline void add_tag(Envelope& envelope, int64_t tag) {
  envelope.argument ^= tag;
  if (tag) envelope.flags |= kTagged;
}

enum Verdict { kAgreed, kMismatch, kRevoked, kCountsAsked };

// Every rank judges the same envelopes, so all reach the same verdict.
SHMEM_ANYWHERE Verdict judge(const Envelope* heard, int size) {
  uint64_t balance = 0;
  unsigned flags = 0;
  bool same = true;
  for (int i = 0; i < size; ++i) {
    same &= same_call(heard[i], heard[0]);
    balance += heard[i].balance;
    flags |= heard[i].flags;
  }
  if (flags & kRevokes) return kRevoked;
  if (!same || (flags & kBad)) return kMismatch;
  if (flags & kAsks) return kCountsAsked;
  return balance ? kMismatch : kAgreed;
}

inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

// A sender adds this to its balance, and a receiver takes it away. Pairs that exchange nothing need no entry.
inline uint64_t weight(uint64_t sender, uint64_t receiver, int64_t bytes) {
  return bytes ? mix(mix(sender << 32 | receiver) + bytes) : 0;
}

}  // namespace shmem

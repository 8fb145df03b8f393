// The direct route as one kernel: handshake, copies and completion flags. This is the general case;
// exchange_flat.h cuts the commonest ones short.
//
// Thread j of a block looks after peer j. Every block reads the mailbox and reaches the verdict by
// itself; whichever block finishes a phase last speaks for the grid. Nothing here depends on the
// width of a wavefront.

#include <type_traits>

#include "kernels/device_fold.h"
#include "kernels/device_tiles.h"
#include "kernels/exchange_flat.h"

namespace shmem {
namespace {

constexpr int kFewRanks = 8;  // fewer arguments launch faster

// Blocks that should fit on a compute unit. On AMD three would spill registers.
#ifdef SHMEM_HIP
constexpr int kResident = 2;
#else
constexpr int kResident = 3;
#endif

// Only the `kFull` kernel folds and knows of neighbours, so that plain exchanges do not pay for either.
template <int N, bool kFull>
struct Block : Arguments<N> {
  Envelope heard[N];
  uint32_t to_deliver[N], to_take[N];
  char* destinations[kFull ? N : 1];  // of the peers that get tiles
  std::conditional_t<kFull, AnyScope<N>, TeamScope> scope;

  __device__ int me() const { return this->team.rank; }
  __device__ int size() const { return this->team.size; }
  __device__ bool folds() const { return kFull && this->call.reduction.dtype; }
  __device__ bool has_tiles() const { return kFull && this->call.tiles; }
  __device__ Slot* inbox(int j) const { return Arguments<N>::inbox(scope, j); }
  __device__ Slot* outbox(int j) const { return Arguments<N>::outbox(scope, j); }
  __device__ Region chunk(int owner, int sender, int64_t k) const {
    return this->team.chunk(this->mailboxes[owner] + this->team.mailbox_bytes(), sender, k);
  }

  __device__ bool arrive(int counter) const { return arrive_last(&this->patience.state->arrivals[counter]); }

  // Waits until `ready(j)` holds for every peer.
  template <class Ready>
  __device__ bool await(Ready ready) {
    const int j = threadIdx.x;
    const bool ok = j >= size() || spin_until(this->patience, this->call.envelope.op, j, [&] { return ready(j); });
    return __syncthreads_and(ok);
  }

  // Runs the small moves of all peers side by side, each peer's on its own group of threads.
  template <class MovesOf>
  __device__ void copy_small(MovesOf moves_of) {
    const int lanes = 1 << this->lane_bits, j = threadIdx.x >> this->lane_bits;
    if (j >= size()) return;
    moves_of(j).each(
        [&](const Move& move) { device_copy(move, {int(threadIdx.x & (lanes - 1)), lanes, 0, 1, nullptr}); });
  }

  // The peer with which this block begins. The blocks are spread evenly over those that get anything,
  // which keeps all links busy at once.
  __device__ int first_peer() const {
    int busy = 0, peer = 0;
    for (int j = 0; j < size(); ++j) busy += to_deliver[j] != 0;
    for (int skip = busy ? (me() + blockIdx.x) % busy : 0; busy && (!to_deliver[peer] || skip--);) ++peer;
    return peer;
  }

  // Deals the tiles of all moves out to the blocks. `drawn` has a counter for each peer, or is null.
  template <class MovesOf>
  __device__ void copy_large(int start, uint32_t* drawn, MovesOf moves_of) {
    for (int d = 0; d < size(); ++d) {
      const int j = (start + d) % size();
      int place = (blockIdx.x + gridDim.x - j * gridDim.x / size()) % gridDim.x;
      moves_of(j).each([&](const Move& move) {
        // A peer's only box takes the whole grid. One of several takes a block for each tile, so that small
        // ones run side by side.
        const bool only = move.bytes == this->traffic[j].send_bytes;
        const int blocks = only ? gridDim.x : smaller(gridDim.x, pieces(move.bytes, kTileBytes));
        if (place < blocks)
          device_copy(move, {int(threadIdx.x), kThreads, place, blocks, only && drawn ? drawn + j : nullptr});
        place = (place + gridDim.x - blocks) % gridDim.x;
      });
    }
  }

  __device__ void post() {
    if (!(this->call.envelope.flags & kAsks))
      copy_small([&](int j) {
        const Traffic& t = this->traffic[j];
        if (j == me() || !scope.includes(j) || t.send_bytes > this->team.inline_bytes) return Moves{};
        return this->call.pack(t, 0, t.send_bytes, outbox(j)->payload());
      });
    Arguments<N>::post(scope);
  }

  __device__ void count_deliveries() {
    if (const int j = threadIdx.x; j < size()) {
      const bool own = j == me();
      to_deliver[j] =
          own && folds() ? 0 : this->team.deliveries(this->traffic[j].send_bytes, own ? 1 : heard[j].address);
      to_take[j] =
          own && folds() ? 0 : this->team.deliveries(this->traffic[j].recv_bytes, own ? 1 : this->traffic[j].address);
      if constexpr (kFull)
        destinations[j] = !to_deliver[j] ? nullptr : own ? this->call.dst : reinterpret_cast<char*>(heard[j].address);
    }
    __syncthreads();
  }

  __device__ void record(Heard* entries) const {
    const int j = threadIdx.x;
    if (j < size()) entries[j] = {heard[j], this->traffic[j].recv_bytes};
  }

  // Tells the host how the exchange has ended. One block calls it.
  __device__ void tell_host(bool failed) {
    ChannelState& state = *this->patience.state;
    Report& report = *this->patience.report;
    const unsigned flags = this->call.envelope.flags;
    if (failed && this->number && threadIdx.x == 0) report.failures[this->number % kKeptFailures] = this->number;
    if (flags & kAwaited) {
      record(report.answer);
      if (threadIdx.x == 0) report.answer_failed = failed;
    } else if (failed && !(flags & (kBad | kRevokes))) {  // with those, the host has raised already
      if (state.faults == load(&report.faults_taken)) {
        record(report.fault);
        if (threadIdx.x == 0) report.fault_number = this->number;
      }
      gather_block();
      if (threadIdx.x == 0) {
        signal_set(&report.faults, ++state.faults);
        signal_set(&report.alarm, 1);
      }
    }
  }

  // Ends the handshake. Called by the block that arrived last, so every block has read the old state.
  __device__ void conclude(Verdict verdict) {
    ChannelState& state = *this->patience.state;
    const bool failed = verdict == kMismatch || verdict == kRevoked;
    if (threadIdx.x == 0) {
      if (!scope.among_neighbours()) state.sequence = scope.team_sequence;
      if (verdict == kRevoked) signal_set(&this->patience.report->revoked, 1);
      state.failed = failed;
    }
    if (const int j = threadIdx.x; j < size()) {
      state.tiles_drawn[j] = 0;
      if (scope.among_neighbours() && (heard[j].flags & kAmongNeighbours)) state.pair_counts[j] = scope.sequence(j);
    }
    tell_host(failed);
  }

  __device__ bool bounces(int j) const { return j != me() && to_take[j] && !this->traffic[j].address; }

  // Takes what came behind the envelopes or, for `k` of 0 or more, that chunk of the scratch.
  // Inlined on NVIDIA, its loops make `run` spill more registers.
  __device__ SHMEM_OUT_OF_LINE_ON_NVIDIA void fold(int64_t k) {
    const Traffic& own = this->traffic[me()];
    const int64_t at = larger(k, 0) * this->team.chunk_bytes;
    const int64_t bytes = k < 0 ? own.recv_bytes : this->team.chunk_size(own.recv_bytes, k);
    device_fold(this->call.reduction, this->call.dst + own.recv_start + at, size(), bytes,
                int64_t(blockIdx.x) * kThreads + threadIdx.x, (k < 0 ? 1 : int64_t(gridDim.x)) * kThreads, [&](int j) {
                  return j == me() ? this->call.src + own.send_start + at
                                   : (k < 0 ? inbox(j)->payload() : chunk(me(), j, k)).base;
                });
  }

  __device__ void take_payloads() {
    if (folds()) {
      if (this->traffic[me()].recv_bytes <= this->team.inline_bytes) fold(-1);
      return;
    }
    copy_small([&](int j) {
      const Traffic& t = this->traffic[j];
      if (t.recv_bytes > this->team.inline_bytes) return Moves{};
      return j == me() ? this->call.store(t, 0) : this->call.unpack(t, 0, t.recv_bytes, inbox(j)->payload());
    });
  }

  __device__ Moves delivery(int j, uint32_t k) const {
    const Traffic& t = this->traffic[j];
    if (k >= to_deliver[j] || (has_tiles() && destinations[j])) return {};
    if (j == me() || heard[j].address) return this->call.store(t, j == me() ? 0 : heard[j].address);
    return this->call.pack(t, k * this->team.chunk_bytes, this->team.chunk_size(t.send_bytes, k), chunk(j, me(), k));
  }

  __device__ void take_chunks(int start, uint32_t k) {
    if (folds()) return fold(k);
    copy_large(start, nullptr, [&](int j) {
      const Traffic& t = this->traffic[j];
      if (k >= to_take[j] || !bounces(j)) return Moves{};
      return this->call.unpack(t, k * this->team.chunk_bytes, this->team.chunk_size(t.recv_bytes, k),
                               chunk(me(), j, k));
    });
  }

  // True in the block that concluded the handshake, unless a wait gave up.
  __device__ bool transfer(bool is_last_wait) {
    count_deliveries();
    uint32_t rounds = 0;
    bool bouncing = false, concluded = false, walks = !has_tiles();
    for (int j = 0; j < size(); ++j) {
      rounds = larger(rounds, larger(to_deliver[j], to_take[j]));
      bouncing |= bounces(j);
      walks = walks || (to_deliver[j] && !destinations[j]);
    }
    const bool only_last_waits = rounds <= 1 && !bouncing;
    if (rounds == 0 && is_last_wait) admit_successor();
    if (blockIdx.x == 0) take_payloads();
    if (rounds == 0) {
      if ((concluded = arrive(0))) conclude(kAgreed);
      return concluded;
    }

    if (has_tiles()) copy_tiles(this->call.tiles, this->call.tile_count, this->call.src, destinations);
    const int peer = threadIdx.x, start = walks ? first_peer() : 0;
    for (uint32_t k = 0; k < rounds; ++k) {
      if (k >= 2 && !await([&](int j) { return k >= to_deliver[j] || inbox(j)->count(kTaken) + 2 > k; })) return false;
      if (walks)
        copy_large(start, k ? nullptr : this->patience.state->tiles_drawn, [&](int j) { return delivery(j, k); });
      if (arrive(0)) {
        if (peer < size() && (k < to_deliver[peer] || peer == me()))
          outbox(peer)->raise(kDelivered, scope.sequence(peer), k + 1);
        if (k == 0) conclude(kAgreed);
        concluded |= k == 0;
      } else if (only_last_waits) {
        return false;  // the last block alone keeps the kernel open until the peers' data is here
      }
      // Our own flag says that all our blocks have sent chunk k, which in place is overwritten next.
      if (!await([&](int j) { return (k >= to_take[j] && j != me()) || inbox(j)->count(kDelivered) > k; }))
        return false;
      if (!bouncing) continue;
      take_chunks(start, k);
      if (arrive(1) && peer < size() && bounces(peer)) outbox(peer)->raise(kTaken, scope.sequence(peer), k + 1);
    }
    return concluded;
  }

  // Pairs that agree exchange their data whatever the others do, since each knows only of its own neighbours.
  // Returns whether any neighbour disagrees.
  __device__ bool judge_neighbours() {
    const int j = threadIdx.x;
    const bool left_out = j < size() && !pair_agrees(heard[j], this->call.envelope);
    if (left_out) this->traffic[j] = {};
    return __syncthreads_or(left_out && scope.includes(j));
  }

  // After a dispute among neighbours. The revocation takes the place of our envelope in the team's next exchange.
  __device__ void revoke() {
    if constexpr (kFull) {
      for (int j = threadIdx.x / kWords; j < size(); j += kThreads / kWords)
        if (scope.includes(j) && !(heard[j].flags & kAmongNeighbours))  // withdrawn unread
          store_relaxed(&outbox(j)->words[threadIdx.x % kWords], Slot::stamp(scope.sequence(j) - 2, 0));
      const uint16_t flags = this->call.envelope.flags;
      __syncthreads();
      if (threadIdx.x == 0) {
        scope.neighbours = 0;
        this->call.envelope.flags = kRevokes;
        this->fenced = true;
      }
      __syncthreads();
      Arguments<N>::post(scope);
      __syncthreads();
      if (threadIdx.x == 0) this->call.envelope.flags = flags;
      __syncthreads();
      conclude(kRevoked);
    }
  }

  // An exchange on a revoked channel fails by itself, and has heard only its own envelope.
  __device__ void drop() {
    if (const int j = threadIdx.x; j < size()) heard[j] = j == me() ? this->call.envelope : Envelope{};
    if (blockIdx.x == 0) tell_host(true);
  }

  // Out of line, so that the short cut does not pay for its registers.
  __device__ SHMEM_OUT_OF_LINE_ON_NVIDIA void run(bool posted, bool revoked) {
    if (revoked) return drop();
    for (bool speaks = blockIdx.x == 0 && !posted;;) {
      if (speaks) post();
      if (this->call.envelope.flags & kRevokes) return conclude(kRevoked);
      if (!this->listen(scope, heard)) return;
      // The call's last exchange meets the same dispute, or the revocation that it has led to.
      const bool disputed = scope.among_neighbours() && judge_neighbours() && !(this->call.envelope.flags & kFollowed);
      const Verdict verdict = scope.among_neighbours() ? kAgreed : judge(heard, size());
      if (verdict == kAgreed) {
        if (this->role == kGate) return open_gate(*this->patience.state, scope.team_sequence);
        if (transfer(!disputed) && disputed) revoke();
        return;
      }
      speaks = arrive(0);
      if (verdict != kCountsAsked || (this->call.envelope.flags & kAsks)) {
        if (speaks) conclude(verdict);
        return;
      }
      if (threadIdx.x == 0) {  // the askers now know their counts, and come again
        ++scope.team_sequence;
        this->fenced = true;  // our envelope lets the blocks arrive again, so it must follow their counter's reset
      }
      __syncthreads();
    }
  }
};

template <int N, bool kFull>
__global__ __launch_bounds__(kThreads, kResident) void exchange_kernel(SHMEM_BY_VALUE Arguments<N> arguments) {
  __shared__ Block<N, kFull> block;
  const bool behind_gate = arguments.role == kBehindGate, large = !kFull && arguments.path == kLarge;
  if (large && behind_gate) prefetch_first_tile(arguments);
  stage<Arguments<N>>(block, arguments);  // while the forerunner ends
  await_forerunner();
  const ChannelState& state = *arguments.patience.state;
  const bool continues = arguments.call.envelope.flags & kContinues;
  const TeamScope team{state.sequence + 1};
  const uint32_t failed = state.failed;
  if constexpr (kFull) {
    const bool among_neighbours = arguments.call.envelope.flags & kAmongNeighbours;
    if (threadIdx.x < N) block.scope.pair_sequence[threadIdx.x] = state.pair_counts[threadIdx.x] + 1;
    if (threadIdx.x == 0)
      block.scope.neighbours = among_neighbours ? arguments.neighbours | uint64_t(1) << arguments.team.rank : 0;
  }
  const bool follows = behind_gate || continues;
  // `broken` can change while we read it, and a block must not split over it. No branch, so the loads overlap.
  if (__syncthreads_or(state.broken | ((failed != 0) & follows))) return;
  const bool revoked = failed && __syncthreads_or(load(&arguments.patience.report->revoked));
  if (!revoked) {
    if (arguments.path == kSmall && exchange_small<N, kFull>(block, team, block.heard)) return;
    if (large && exchange_large<N>(block, team, block.heard)) return;
  }

  if (threadIdx.x == 0) block.scope.team_sequence = team.team_sequence;
  __syncthreads();
  block.run(arguments.path != kGeneral || behind_gate, revoked);
}

template <int N>
void launch_for(const ExchangeLaunch& common, const Traffic* traffic, char* const* mailboxes, int blocks, bool early,
                uintptr_t stream) {
  Arguments<N> arguments{common, {}, {}};
  std::memcpy(arguments.traffic, traffic, common.team.size * sizeof *traffic);
  std::memcpy(arguments.mailboxes, mailboxes, common.team.size * sizeof *mailboxes);
  const bool full = common.call.reduction.dtype || (common.call.envelope.flags & (kAmongNeighbours | kOfHalo));
  launch(full ? exchange_kernel<N, true> : exchange_kernel<N, false>, dim3(blocks), kThreads, stream, arguments, early);
}

template <int N, bool kFull>
int load_for() {
  preload(exchange_kernel<N, kFull>);
  int blocks;
  CHECK(hipOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, reinterpret_cast<const void*>(&exchange_kernel<N, kFull>),
                                                     kThreads, 0));
  return blocks;
}

}  // namespace

void launch_exchange(const ExchangeLaunch& common, const Traffic* traffic, char* const* mailboxes, int blocks,
                     bool early, uintptr_t stream) {
  (common.team.size <= kFewRanks ? launch_for<kFewRanks> : launch_for<kMaxKernelRanks>)(common, traffic, mailboxes,
                                                                                        blocks, early, stream);
}

bool can_launch_early() {
#ifdef SHMEM_HIP
  return false;
#else
  return preload(exchange_kernel<kFewRanks, false>).ptxVersion >= 90;  // older code has no `await_forerunner`
#endif
}

int load_exchange_kernels() {
  return smaller(smaller(load_for<kFewRanks, false>(), load_for<kFewRanks, true>()),
                 smaller(load_for<kMaxKernelRanks, false>(), load_for<kMaxKernelRanks, true>()));
}

}  // namespace shmem

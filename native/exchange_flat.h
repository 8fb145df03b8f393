// The exchange kernel's arguments, and its short cut for equal, contiguous, aligned blocks.
//
// A GPU runs scalar code slowly: the general case spends longer on its bookkeeping than a small
// exchange takes. The short cut speaks the same protocol, so each rank may take either.
#pragma once

#include "device_copy.h"
#include "device_wait.h"

namespace shmem {

template <int N>
struct Arguments : ExchangeLaunch {
  Leg legs[N];
  char* mailboxes[N];
};
static_assert(sizeof(Arguments<kMaxKernelRanks>) <= 4096 && kMaxKernelRanks <= kThreads);

// True in the block that gets here last, which then sees and speaks for all blocks' stores.
__device__ inline bool arrive_last(uint32_t* arrivals) {
  gather_block();
  if (gridDim.x == 1) return true;
  bool last = false;
  if (threadIdx.x == 0) {
    uint32_t before;
#ifdef __CUDA_ARCH__
    asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(arrivals) : "memory");
#else
    before = __atomic_fetch_add(arrivals, 1, __ATOMIC_ACQ_REL);
#endif
    last = before == gridDim.x - 1;
    if (last) *arrivals = 0;
  }
  return __syncthreads_or(last);
}

// Leaves the turn for the grid behind the gate to take.
__device__ inline void open_gate(ChannelState& state, uint32_t turn) {
  if (threadIdx.x != 0) return;
  state.turn = turn - 1;
  state.failed = 0;
}

// Consecutive tiles go to different peers, which keeps all links busy at once. Blocks draw tiles
// from a counter: with a fixed deal they drift apart in memory, which costs several percent.
__device__ inline void copy_blocks(uint4* const* targets, const uint4* const* sources, const Geometry& team,
                                   int64_t words, uint32_t* drawn) {
  constexpr int kDepth = 2 * kUnroll, kTileWords = kDepth * kThreads;
  __shared__ unsigned next[2];
  const unsigned tiles = pieces(words, kTileWords) * team.size;
  const bool draws = tiles > 4 * gridDim.x;  // not worth its latency for a few tiles each
  for (unsigned tile = blockIdx.x, side = 0; tile < tiles; side ^= 1) {
    if (draws && threadIdx.x == 0) next[side] = gridDim.x + atomicAdd(drawn, 1u);
    const unsigned j = (tile + team.rank) % team.size;
    const int64_t at = int64_t(tile / team.size) * kTileWords;
    copy_loop<kDepth>(targets[j] + at, sources[j] + at, int(smaller(kTileWords, words - at)),
                      {int(threadIdx.x), kThreads, 0, 1});
    if (draws) __syncthreads();
    tile = draws ? next[side] : tile + gridDim.x;
  }
}

// False if a peer disagrees, bounces, is misaligned or stays away. Our envelopes are out by then, and
// the general case takes over.
template <int N>
__device__ inline bool exchange_flat(const Arguments<N>& a, uint32_t turn) {
  __shared__ uint4* targets[N];
  __shared__ const uint4* sources[N];
  const Envelope& ours = a.call.envelope;
  const int me = a.team.rank, lanes = 1 << a.lane_bits, lane = threadIdx.x & (lanes - 1);
  const bool active = int(threadIdx.x >> a.lane_bits) < a.team.size, leads = active && lane == 0;
  const int j = active ? threadIdx.x >> a.lane_bits : 0;
  const bool small = 16 * a.flat_words <= a.team.inline_bytes;
  Envelope *inbox = a.team.slot(a.mailboxes[me], turn, j), *outbox = a.team.slot(a.mailboxes[j], turn, me);
  const auto* source = reinterpret_cast<const uint4*>(a.call.src + a.legs[j].send_start);
  auto* destination = reinterpret_cast<uint4*>(a.call.dst + a.legs[j].recv_start);

  if (blockIdx.x == 0 && a.role != kBehindGate) {
    if (active && small && j != me)
      copy_loop(reinterpret_cast<uint4*>(outbox + 1), source, int(a.flat_words), {lane, lanes, 0, 1});
    if (leads) address_to(*outbox, ours, a.legs[j]);
    gather_block();
    if (leads) signal_set(&outbox->turn, turn);
  }

  bool usual = true;
  if (leads) {
    usual = spin_until(a.patience, ours.op, [&] { return load(&inbox->turn) == turn; });
    const Envelope theirs = *inbox;
    usual = usual && same_call(theirs, ours) && !(theirs.flags & (kBad | kAsks)) &&
            (small || j == me || (theirs.address && theirs.address % 16 == 0));
    targets[j] = j == me ? destination : reinterpret_cast<uint4*>(theirs.address);
    sources[j] = source;
  }
  if (!__syncthreads_and(usual)) return false;

  ChannelState& state = *a.patience.state;
  if (a.role == kGate) {
    open_gate(state, turn);
    return true;
  }
  if (!small) {
    copy_blocks(targets, sources, a.team, a.flat_words, &state.tiles_drawn);
    if (!arrive_last(&state.arrivals[0])) return true;
    if (leads && j != me) {
      signal_set(&outbox->delivered, 1);
      if (!spin_until(a.patience, ours.op, [&] { return load(&inbox->delivered) != 0; }))
        a.patience.report->missing[j] = 1;
    }
  } else if (active) {
    copy_loop(destination, j == me ? source : reinterpret_cast<const uint4*>(inbox + 1), int(a.flat_words),
              {lane, lanes, 0, 1});
  }
  if (threadIdx.x == 0) {
    state.turn = turn;
    state.failed = 0;
    state.tiles_drawn = 0;
  }
  return true;
}

}  // namespace shmem

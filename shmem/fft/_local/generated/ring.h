// Several phases in one launch, through a ring of slices that stays in the cache. Each further phase then saves a pass
// over memory. Blocks draw tickets, and wait only for lower ones.

struct Ring {
  Index slices, lag, slots;     // each phase runs `lag` slices behind the one before it
  unsigned long long* tickets;  // and behind them, for each phase and slice, a count of the finished tiles
};

// What a block does: one tile of one phase.
struct Task {
  unsigned phase, slice, slot, number;
  bool exists;
};

// The wait is for blocks that are running, so its end means a fault of the machine. A crash is better than wrong data.
DEVICE void await_count(const unsigned* counter, unsigned count) {
  for (unsigned polls = 0; !has_reached(counter, count); ++polls) {
    if (polls < 1u << 27) continue;
#if defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
    __trap();
#else
    __builtin_trap();
#endif
  }
}

// The counts run on from launch to launch, so that nothing has to reset them.
DEVICE unsigned* count_of(const Ring& ring, unsigned phase, unsigned slice) {
  return reinterpret_cast<unsigned*>(ring.tickets + 1) + phase * unsigned(ring.slices) + slice;
}

template <int kPhases>
DEVICE Task task_of(const Ring& ring, const unsigned (&tiles)[kPhases], unsigned ticket) {
  unsigned all = 0, phase = 0;
#pragma unroll
  for (int p = 0; p < kPhases; ++p) all += tiles[p];
  unsigned number = ticket % all;
#pragma unroll
  for (int p = 0; p + 1 < kPhases; ++p)
    if (phase == p && number >= tiles[p]) number -= tiles[p], ++phase;
  const unsigned slice = ticket / all - phase * unsigned(ring.lag);
  return {phase, slice, slice % unsigned(ring.slots), number, slice < ring.slices};
}

// Waits until the task's source is written, or its slot is free. Others may then still read shared memory.
template <int kPhases>
DEVICE Task draw_task(const Ring& ring, const unsigned (&tiles)[kPhases]) {
  unsigned* const notice = reinterpret_cast<unsigned*>(tile);  // AMD has no shared memory to spare for it
  if (threadIdx.x == 0) {
    const unsigned long long drawn = atomicAdd(ring.tickets, 1ull);
    const unsigned launches = drawn / gridDim.x + 1;
    const Task task = task_of(ring, tiles, *notice = drawn % gridDim.x);
    const unsigned before = task.phase ? task.phase - 1 : kPhases - 1;
    const unsigned slice = task.phase ? task.slice : task.slice - unsigned(ring.slots);
    unsigned count = 0;
#pragma unroll
    for (int p = 0; p < kPhases; ++p) count = before == p ? tiles[p] : count;
    if (task.exists && slice < ring.slices) await_count(count_of(ring, before, slice), launches * count);
  }
  __syncthreads();
  return task_of(ring, tiles, *notice);
}

// Thread 0 tells the other blocks that this one has written its part of the slot, or has read it. On AMD neither the
// barrier nor that thread's fence waits for the accesses of other wavefronts, so each waits for its own.
template <int kPhases>
DEVICE void finish_task(const Ring& ring, const Task& task) {
  shmem::detail::await_memory();
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (task.phase + 1 < kPhases) shmem::detail::release_fence<shmem::detail::kThisGpu>();
  if (task.exists) atomicAdd(count_of(ring, task.phase, task.slice), 1u);
}

// Finds the rows whose rank is not `own`. Needs the macros RANK and KEY, two integer types, THREADS, ROWS and RUN.
//
// Each thread looks at ROWS consecutive rows. `pitch` is the stride of `ranks` in bytes.

typedef long long Index;

constexpr int kSlots = 4 * THREADS, kGroup = 16;

// Fills `keys` with the ranks, or with `size` for those outside the team. Returns how many rows leave.
__device__ inline int read_keys(const char* ranks, Index pitch, Index first, Index rows, int own, int size, int* keys) {
  int leaving = 0;
#pragma unroll
  for (int u = 0; u < ROWS; ++u) {
    const Index rank = first + u < rows ? Index(*reinterpret_cast<const RANK*>(ranks + (first + u) * pitch)) : own;
    keys[u] = rank < 0 || rank > size ? size : int(rank);
    leaving += keys[u] != own;
  }
  return leaving;
}

// Adds up the rows that leave: for each key, for each block, and for each run of RUN blocks.
extern "C" __global__ void count_leaving(const char* __restrict__ ranks, Index pitch, Index rows, int own, int size,
                                         unsigned long long* by_key, unsigned long long* by_block,
                                         unsigned long long* by_run) {
  // Most rows go to a few ranks. A key that wins its slot is counted there, and costs one global atomic a block.
  __shared__ int winners[kSlots], tallies[kSlots], total;
  int keys[ROWS];
  const int leaving =
      read_keys(ranks, pitch, (Index(blockIdx.x) * THREADS + threadIdx.x) * ROWS, rows, own, size, keys);
  for (int slot = threadIdx.x; slot < kSlots; slot += THREADS) tallies[slot] = 0;
  if (threadIdx.x == 0) total = 0;
#pragma unroll
  for (int u = 0; u < ROWS; ++u)
    if (keys[u] != own) winners[keys[u] % kSlots] = keys[u];
  __syncthreads();

  if (leaving) atomicAdd(&total, leaving);
#pragma unroll
  for (int u = 0; u < ROWS; ++u) {
    if (keys[u] == own) continue;
    if (winners[keys[u] % kSlots] == keys[u])
      atomicAdd(&tallies[keys[u] % kSlots], 1);
    else
      atomicAdd(&by_key[keys[u]], 1ull);
  }
  __syncthreads();

  for (int slot = threadIdx.x; slot < kSlots; slot += THREADS)
    if (tallies[slot]) atomicAdd(&by_key[winners[slot]], static_cast<unsigned long long>(tallies[slot]));
  if (threadIdx.x == 0 && total) atomicAdd(&by_run[blockIdx.x / RUN], by_block[blockIdx.x] = total);
}

// Lists the rows that leave and their keys, in order.
extern "C" __global__ void list_leaving(const char* __restrict__ ranks, Index pitch, Index rows, int own, int size,
                                        const unsigned long long* by_block, const unsigned long long* by_run,
                                        Index* listed_rows, KEY* listed_keys) {
  __shared__ int by_thread[THREADS], by_group[THREADS / kGroup];
  __shared__ unsigned long long earlier;  // the rows that leave from the blocks before this one
  if (!by_block[blockIdx.x]) return;
  const int thread = threadIdx.x;
  const Index first = (Index(blockIdx.x) * THREADS + thread) * ROWS;
  int keys[ROWS];
  const int leaving = by_thread[thread] = read_keys(ranks, pitch, first, rows, own, size, keys);
  if (thread == 0) earlier = 0;
  __syncthreads();

  unsigned long long share = 0;
  for (unsigned run = thread; run < blockIdx.x / RUN; run += THREADS) share += by_run[run];
  for (unsigned block = blockIdx.x / RUN * RUN + thread; block < blockIdx.x; block += THREADS) share += by_block[block];
  if (share) atomicAdd(&earlier, share);

  int before = 0;
  for (int other = thread / kGroup * kGroup; other < thread; ++other) before += by_thread[other];
  if (thread % kGroup == kGroup - 1) by_group[thread / kGroup] = before + leaving;
  __syncthreads();
  if (!leaving) return;
  for (int group = 0; group < thread / kGroup; ++group) before += by_group[group];

  Index at = earlier + before;
#pragma unroll
  for (int u = 0; u < ROWS; ++u) {
    if (keys[u] == own) continue;
    listed_rows[at] = first + u;
    listed_keys[at++] = static_cast<KEY>(keys[u]);
  }
}

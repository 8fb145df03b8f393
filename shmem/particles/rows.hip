// Packs some rows of an array, each of `width` words, or puts them back. Needs the macros WORD, THREADS and TILE_ROWS.
//
// With `listed` below 0, packed row k is the array's row `list[k]`. Otherwise the packed rows are all but the `listed`
// ones, which are in rising order. That needs no index of the many rows that stay where few leave.

typedef long long Index;

// How many listed rows come before the k-th unlisted one. The answer is known to be from `low` to `high`.
__device__ inline Index skipped_before(Index k, const Index* list, Index low, Index high) {
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (list[middle] - middle <= k)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

// The same for two rows, by a whole block. Half of its threads look at each range at once, which takes a few rounds
// of memory's latency where a bisection takes twenty.
__device__ inline void find_skipped(Index first, Index last, const Index* list, Index listed, Index* skipped) {
  constexpr int kWays = THREADS / 2;
  const int end = threadIdx.x / kWays, way = threadIdx.x % kWays;
  const Index k = end ? last : first;
  if (!way) skipped[end] = 0;
  __syncthreads();
  for (Index open = listed; open > 0;) {  // the answer is at most so much more than `skipped`
    const Index step = open / kWays + 1, low = skipped[end], count = low + way * step;
    const auto skips = [&](Index n) { return n <= listed && list[n - 1] - (n - 1) <= k; };
    const bool skips_these = !way || skips(count), skips_more = skips(count + step);
    __syncthreads();
    if (skips_these && !skips_more) skipped[end] = count;
    __syncthreads();
    open = step - 1;
  }
}

// A block moves `tile` packed words, which must be no more than TILE_ROWS rows' worth. `pitch` is in words.
template <bool kPuts>
__device__ inline void move_rows(WORD* __restrict__ to, const WORD* __restrict__ from, Index pitch, Index width,
                                 Index total, Index tile, const Index* __restrict__ list, Index listed) {
  __shared__ Index skipped[2], starts[TILE_ROWS + 1];
  const Index begin = blockIdx.x * tile, first = begin / width, head = begin - first * width;
  const int words = total - begin < tile ? total - begin : tile, rows = (head + words - 1) / width + 1;

  // `spread_of` gives the place in the array of the tile's word.
  const auto move = [&](auto spread_of) {
    constexpr int kInFlight = sizeof(WORD) < 8 ? 8 : 4;
    for (int base = threadIdx.x; base < words; base += kInFlight * THREADS) {
      WORD values[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int word = base + u * THREADS < words ? base + u * THREADS : base;
        values[u] = from[kPuts ? begin + word : spread_of(word)];
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int word = base + u * THREADS;
        if (word < words) to[kPuts ? spread_of(word) : begin + word] = values[u];
      }
    }
  };

  find_skipped(first, first + rows - 1, list, listed, skipped);
  if (listed >= 0 && skipped[0] == skipped[1] && pitch == width) {
    const Index start = begin + skipped[0] * width;
    return move([&](int word) { return start + word; });
  }
  for (int row = threadIdx.x; row < rows; row += THREADS) {
    const Index k = first + row;
    starts[row] = pitch * (listed < 0 ? list[k] : k + skipped_before(k, list, skipped[0], skipped[1])) - row * width;
  }
  __syncthreads();
  // A division by multiplying. It is exact, since neither a tile nor such a width has more than 2^14 words.
  const unsigned long long reciprocal = width > tile ? 0 : (1u << 31) / unsigned(width) + 1;
  move([&](int word) {
    const Index at = head + word;
    return starts[width > tile ? at >= width : unsigned(at) * reciprocal >> 31] + at;
  });
}

extern "C" __global__ void take_rows(WORD* __restrict__ to, const WORD* __restrict__ from, Index pitch, Index width,
                                     Index total, Index tile, const Index* __restrict__ list, Index listed) {
  move_rows<false>(to, from, pitch, width, total, tile, list, listed);
}

extern "C" __global__ void put_rows(WORD* __restrict__ to, const WORD* __restrict__ from, Index pitch, Index width,
                                    Index total, Index tile, const Index* __restrict__ list, Index listed) {
  move_rows<true>(to, from, pitch, width, total, tile, list, listed);
}

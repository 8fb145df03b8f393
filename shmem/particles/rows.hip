// Packs some rows of an array, each of `width` words, or puts them back. Needs the macros WORD and TILE_ROWS.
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

// A block moves `tile` packed words, which must be no more than TILE_ROWS rows' worth. `pitch` is in words.
template <bool kPuts>
__device__ inline void move_rows(WORD* __restrict__ to, const WORD* __restrict__ from, Index pitch, Index width,
                                 Index total, Index tile, const Index* __restrict__ list, Index listed) {
  __shared__ Index skipped[2], starts[TILE_ROWS + 1];
  const Index begin = blockIdx.x * tile, first = begin / width, head = begin - first * width;
  const int words = total - begin < tile ? total - begin : tile, rows = (head + words - 1) / width + 1;

  for (int end = threadIdx.x; end < 2; end += blockDim.x)
    skipped[end] = skipped_before(first + end * (rows - 1), list, 0, listed);
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    const Index k = first + row;
    starts[row] = pitch * (listed < 0 ? list[k] : k + skipped_before(k, list, skipped[0], skipped[1]));
  }
  __syncthreads();

#pragma unroll 4
  for (int word = threadIdx.x; word < words; word += blockDim.x) {
    const Index at = head + word;
    const int row = width > tile ? at >= width : unsigned(at) / unsigned(width);  // 64-bit division is slow
    const Index packed = begin + word, spread = starts[row] + at - row * width;
    to[kPuts ? spread : packed] = from[kPuts ? packed : spread];
  }
}

extern "C" __global__ void take_rows(WORD* __restrict__ to, const WORD* __restrict__ from, Index pitch, Index width,
                                     Index total, Index tile, const Index* __restrict__ list, Index listed) {
  move_rows<false>(to, from, pitch, width, total, tile, list, listed);
}

extern "C" __global__ void put_rows(WORD* __restrict__ to, const WORD* __restrict__ from, Index pitch, Index width,
                                    Index total, Index tile, const Index* __restrict__ list, Index listed) {
  move_rows<true>(to, from, pitch, width, total, tile, list, listed);
}

// Folds the totals of a phase's blocks into the result, always in the same order.
// The generator defines the types Partial, Wide and Result, the function FOLD, and its IDENTITY.

extern "C" __global__ void __launch_bounds__(THREADS)
    shmem_total(Result* result, const Partial* partials, Index count, const unsigned* verdict, Index has_initial,
                Index initial_low, Index initial_high) {
  if (!may_run(verdict)) return;
  const auto fold = [](Wide a, Wide b) { return FOLD(a, b); };
  Wide total = np::cast<Wide>(IDENTITY);
  if (threadIdx.x == 0 && has_initial)
    total = np::cast<Wide>(np::reinterpret<Result>(Pair<Index>{{initial_low, initial_high}}));
#pragma unroll 8
  for (Index i = threadIdx.x; i < count; i += THREADS) total = fold(total, np::cast<Wide>(partials[i]));
  total = fold_block<THREADS>(total, fold);
  if (threadIdx.x == 0) *result = np::cast<Result>(total);
}

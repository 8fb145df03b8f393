// The arithmetic on a tile: each kind of TileStep. Part of kernels.cpp.

// exp(-2 pi i k / N) for each k, from its power series.
template <int N>
struct UnitRoots {
  constexpr UnitRoots() {
    for (int k = 0; k < N; ++k) {
      const long double angle = -2 * 3.14159265358979323846264338327950288L * (2 * k > N ? k - N : k) / N;
      long double sums[2] = {}, term = 1;
      for (int n = 0; n < 40; term *= angle / ++n) sums[n % 2] += n & 2 ? -term : term;
      re[k] = sums[0], im[k] = sums[1];
    }
  }
  Scalar re[N] = {}, im[N] = {};
};

template <int N>
DEVICE Complex unit_root(int k) {
  static constexpr UnitRoots<N> kRoots;
  return {broadcast(kRoots.re[k]), broadcast(kRoots.im[k])};
}

DEVICE Complex get(const Real* slot) { return {once(slot), once(slot + 1)}; }
DEVICE void put(Real* slot, Complex value) { slot[0] = value.re, slot[1] = value.im; }
DEVICE Complex weight(const Scalar* at) { return {broadcast(at[0]), broadcast(at[1])}; }

// Spreads the fetches evenly over the arithmetic. In a burst they would stall it.
class Fetcher {
 public:
  DEVICE Fetcher(Lookahead& ahead, int64_t radix)
      : ahead_(ahead), at_(ahead.at), end_(ahead.end), bytes_(ahead.pace * radix) {}
  DEVICE ~Fetcher() { ahead_.at = at_, ahead_.end = end_; }

  // After each butterfly.
  DEVICE void fetch() {
    if (at_ >= end_) {
      if (ahead_.runs == ahead_.last) return;
      Runs& runs = *ahead_.runs;
      ahead_.is_written = runs.is_written;
      at_ = runs.start / kCacheLine * kCacheLine, end_ = runs.start + runs.bytes;
      runs.start += runs.pitch, ahead_.runs += --runs.count == 0;
    }
    const uintptr_t stop = at_ + bytes_ < end_ ? at_ + bytes_ : end_;
    if (ahead_.is_written)
      for (; at_ < stop; at_ += kCacheLine) __builtin_prefetch((const char*)at_, 1, 2);
    else
      for (; at_ < stop; at_ += kCacheLine) __builtin_prefetch((const char*)at_, 0, 2);
  }

 private:
  Lookahead& ahead_;
  uintptr_t at_, end_;
  const int64_t bytes_;
};

// Reads its legs by `read(leg)`, and writes them by `write(leg, value)`.
template <int kRadix, bool kTwiddled, class Read, class Write>
DEVICE void butterfly(const Scalar* twiddles, Read read, Write write) {
  Complex v[kRadix];
  UNROLLED for (int r = 0; r < kRadix; ++r) v[r] = kTwiddled && r ? read(r) * weight(twiddles + 2 * (r - 1)) : read(r);
  dft<kRadix>(v);
  UNROLLED for (int r = 0; r < kRadix; ++r) write(r, v[r]);
}

// Calls `use` with the radix as a constant, if it is one of routines.py's unrolled ones.
template <int kRadix = 14, class Use>
DEVICE bool with_radix(int64_t radix, Use use) {
  if (radix == kRadix) return use(std::integral_constant<int, kRadix>()), true;
  if constexpr (kRadix > 2) return with_radix<kRadix - 1>(radix, use);
  return false;
}

template <int kRadix, bool kTwiddled>
OUT_OF_LINE void butterflies(Real* tile, const TileStep& given, Lookahead& lookahead) {
  const TileStep step = given;  // a copy, which no store can change
  Fetcher fetcher(lookahead, kRadix);
  for (int64_t b = 0, turn = 0; b < step.count; ++b, turn = turn + 1 == step.period ? 0 : turn + 1) {
    Real* const first = tile + step.slots[b];
    butterfly<kRadix, kTwiddled>((const Scalar*)step.weights + turn * 2 * (kRadix - 1),
                                 [&](int r) { return get(first + r * step.stride); },
                                 [&](int r, Complex value) { put(first + r * step.stride, value); });
    fetcher.fetch();
  }
}

// As prime_dft, for any odd prime. The weights begin with the square of its roots, and the twiddles follow.
OUT_OF_LINE void prime_butterflies(Real* tile, const TileStep step, Lookahead& lookahead) {
  const int64_t half = step.radix / 2;
  const Scalar* const roots = (const Scalar*)step.weights;
  Fetcher fetcher(lookahead, step.radix);
  Complex sums[kLargestPrime / 2], differences[kLargestPrime / 2];
  for (int64_t b = 0; b < step.count; ++b) {
    Real* const first = tile + step.slots[b];
    const Scalar* const twiddles = roots + 2 * (half * half + b % step.period * (step.radix - 1));
    const auto leg = [&](int64_t r) {
      const Complex value = get(first + r * step.stride);
      return step.period > 1 ? value * weight(twiddles + 2 * (r - 1)) : value;
    };
    const Complex head = get(first);
    Complex total = head;
    for (int64_t r = 0; r < half; ++r) {
      const Complex low = leg(r + 1), high = leg(step.radix - 1 - r);
      sums[r] = low + high, differences[r] = low - high, total = total + sums[r];
    }
    put(first, total);
    for (int64_t k = 1; k <= half; ++k) {
      // Two sums of each kind, which halves both the wait for the last term and the rounding error.
      Complex cosines[2] = {head, {}}, sines[2] = {};
      const auto add = [&](int64_t r, int to) {
        const Complex root = weight(roots + 2 * ((k - 1) * half + r));
        cosines[to] = cosines[to] + sums[r] * root.re, sines[to] = sines[to] + differences[r] * root.im;
      };
      for (int64_t r = 1; r < half; r += 2) add(r - 1, 0), add(r, 1);
      if (half % 2) add(half - 1, 1);
      const Complex even = cosines[0] + cosines[1], odd = times_minus_i(sines[0] + sines[1]);
      put(first + k * step.stride, even - odd), put(first + (step.radix - k) * step.stride, even + odd);
    }
    fetcher.fetch();
  }
}

void any_butterflies(Real* tile, const TileStep& step, Lookahead& lookahead) {
  const auto unrolled = [&](auto radix) {
    (step.period > 1 ? butterflies<radix, true> : butterflies<radix, false>)(tile, step, lookahead);
  };
  if (!with_radix(step.radix, unrolled)) prime_butterflies(tile, step, lookahead);
}

void mix(Real* tile, const TileStep step) {
  const Scalar* w = (const Scalar*)step.weights;
  for (const int32_t* slots = step.slots; slots < step.slots + 4 * step.count; slots += 4, w += 4) {
    const Real a = once(tile + slots[0]), b = once(tile + slots[1]);
    tile[slots[2]] = a * w[0] + b * w[1];
    tile[slots[3]] = a * w[2] + b * w[3];
  }
}

void untangle(Real* tile, const TileStep step) {
  const Scalar* w = (const Scalar*)step.weights;
  for (const int32_t* slots = step.slots; slots < step.slots + 2 * step.count; slots += 2, w += 3) {
    const Complex low = get(tile + slots[0]), high = conjugate(get(tile + slots[1]));
    const Complex sum = (low + high) * broadcast(w[0]), difference = (low - high) * weight(w + 1);
    put(tile + slots[0], sum + difference);
    put(tile + slots[1], {sum.re - difference.re, difference.im - sum.im});
  }
}

void clear(Real* tile, const TileStep step) {
  for (int64_t i = 0; i < step.count; ++i) tile[step.slots[i]] = Real{};
}

void compute(char* memory, const TileStep* step, const TileStep* end, Lookahead& lookahead) {
  for (Real* const tile = (Real*)memory; step < end; ++step) {
    switch (step->kind) {
      case TileStep::kClear: clear(tile, *step); break;
      case TileStep::kMix: mix(tile, *step); break;
      case TileStep::kUntangle: untangle(tile, *step); break;
      case TileStep::kButterflies: any_butterflies(tile, *step, lookahead); break;
    }
  }
}

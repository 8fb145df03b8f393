// Complex numbers, and the DFT of a few of them in registers. The GPU's kernels and the host's share it.
// Each defines DEVICE, UNROLLED, Real and `unit_root`.

struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

// What a plan with `wire` stores beside its transposes.
struct alignas(8) WireComplex {
  float re, im;
};
struct WireReal {
  float re;
};

DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
DEVICE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
DEVICE Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
DEVICE Complex operator*(Complex a, Real b) { return {a.re * b, a.im * b}; }
DEVICE Complex conjugate(Complex a) { return {a.re, -a.im}; }
DEVICE Complex times_minus_i(Complex a) { return {a.im, -a.re}; }

// exp(-2 pi i k / N), for a k that is constant once the loops are unrolled.
template <int N>
DEVICE Complex unit_root(int k);

template <int N>
DEVICE Complex rotate(Complex a, int k) {
  if (k == 0) return a;
  return 4 * k == N ? times_minus_i(a) : a * unit_root<N>(k);
}

// For an odd prime. Terms r and N - r have conjugate roots, which halves the products.
template <int N>
DEVICE void prime_dft(Complex* v) {
  constexpr int kHalf = N / 2;
  const Complex first = v[0];
  Complex sums[kHalf], differences[kHalf];
  UNROLLED for (int r = 0; r < kHalf; ++r) {
    sums[r] = v[r + 1] + v[N - 1 - r], differences[r] = v[r + 1] - v[N - 1 - r];
    v[0] = v[0] + sums[r];
  }
  UNROLLED for (int k = 1; k <= kHalf; ++k) {
    Complex cosines = first + sums[0] * unit_root<N>(k).re, sines = differences[0] * unit_root<N>(k).im;
    UNROLLED for (int r = 1; r < kHalf; ++r) {
      const Complex root = unit_root<N>(k * (r + 1) % N);
      cosines = cosines + sums[r] * root.re, sines = sines + differences[r] * root.im;
    }
    v[k] = cosines - times_minus_i(sines), v[N - k] = cosines + times_minus_i(sines);
  }
}

// The factor of n that goes last: all of its smallest prime, or for a prime power its radix.
DEVICE constexpr int last_factor(int n) {
  int prime = 2, power = 1;
  while (prime < n && n % prime != 0) ++prime;
  while (n / power % prime == 0) power *= prime;
  return power < n ? power : n > 4 && prime == 2 ? 4 : prime;
}

// Factors that are coprime need no twiddles between them, in the order of Good and Thomas.
template <int N>
DEVICE void dft(Complex* v) {
  constexpr int kParts = N > 1 ? last_factor(N) : 1, kRest = N / kParts;
  constexpr bool kCoprime = kRest % kParts != 0 && kParts % (kRest > 1 ? kRest : 2) != 0;
  if constexpr (N == 2) {
    const Complex sum = v[0] + v[1];
    v[1] = v[0] - v[1], v[0] = sum;
  } else if constexpr (kRest > 1) {
    Complex parts[kParts][kRest];
    UNROLLED for (int p = 0; p < kParts; ++p) {
      UNROLLED for (int k = 0; k < kRest; ++k) parts[p][k] = v[(k * kParts + p * (kCoprime ? kRest : 1)) % N];
      dft<kRest>(parts[p]);
    }
    UNROLLED for (int k = 0; k < kRest; ++k) {
      Complex column[kParts];
      UNROLLED for (int p = 0; p < kParts; ++p) column[p] = rotate<N>(parts[p][k], kCoprime ? 0 : p * k);
      dft<kParts>(column);
      UNROLLED for (int p = 0; p < kParts; ++p) v[p * kRest + k] = column[kCoprime ? (p * kRest + k) % kParts : p];
    }
  } else if constexpr (N > 1) {
    prime_dft<N>(v);
  }
}

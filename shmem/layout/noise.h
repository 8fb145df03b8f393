// Standard normal noise as a function of the index, for the host and for kernels. _noise.py fills in the struct.
//
// Elements 2k and 2k + 1 of a field, in C order, are pair k. Philox gives it 128 bits, and Box-Muller two values.
// All arithmetic is in double precision, so single precision is its rounding.
#pragma once

// A block of each of `fields` arrays. It has `runs` stretches of `run` elements that follow each other in the array.
struct Noise {
  unsigned long long seed;
  double variance;
  long long fields, runs, run;
  long long first;  // the array's index of the block's first element
  long long ndim;   // the axes along which the runs lie, innermost first
  long long extents[32], strides[32];
};

struct Words {
  unsigned a, b, c, d;
};

struct Pair {
  double even, odd;
};

// Philox 4x32-10, of Salmon, Moraes, Dror and Shaw.
__device__ inline Words philox(unsigned long long key, unsigned long long low, unsigned long long high) {
  Words w{unsigned(low), unsigned(low >> 32), unsigned(high), unsigned(high >> 32)};
  unsigned key0 = unsigned(key), key1 = unsigned(key >> 32);
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
    const unsigned long long p = 0xD2511F53ull * w.a, q = 0xCD9E8D57ull * w.c;
    w = {unsigned(q >> 32) ^ w.b ^ key0, unsigned(q), unsigned(p >> 32) ^ w.d ^ key1, unsigned(p)};
  }
  return w;
}

// Word by word, since a CPU converts 32 bits without a branch and in vectors.
__device__ inline double real_of(unsigned word) { return int(word ^ 0x80000000u) + 0x1p31; }

// In (0, 1]. Its least value, 2^-65, gives a radius of 9.5 standard deviations.
__device__ inline double uniform_of(Words w) { return real_of(w.a) * 0x1p-32 + (real_of(w.b) + 0.5) * 0x1p-64; }

// A point on the unit circle. Two bits choose the quarter, so the angle is small and Taylor's series are exact.
__device__ inline Pair direction_of(Words w) {
  const double angle = (int(w.c) * 0x1p-31 + (int(w.d >> 2) + 0.5) * 0x1p-61) * 0.78539816339744830962;
  const double square = angle * angle;
  double cosine = 1, sine = 1;
  for (int n = 16; n > 0; n -= 2) {
    cosine = 1 - cosine * (square * (1.0 / (n * (n - 1))));
    sine = 1 - sine * (square * (1.0 / (n * (n + 1))));
  }
  sine *= angle;
  const int sign = 1 - int(w.d & 2), turns = int(w.d & 1);
  const double x = sign * (1 - turns), y = sign * turns;  // 1, i, -1 or -i
  return {x * cosine - y * sine, x * sine + y * cosine};
}

__device__ inline double radius_of(double uniform, double variance) { return sqrt(-2 * variance * log(uniform)); }

// The array's index of the first element of a run.
__device__ inline long long start_of(const Noise& noise, long long run) {
  long long start = noise.first;
  for (int axis = 0; axis < noise.ndim; run /= noise.extents[axis++])
    start += run % noise.extents[axis] * noise.strides[axis];
  return start;
}

// Stores those elements of a pair that lie in the run. `at` is the place of the even one there, from -1 on.
template <class Real>
__device__ inline void store_pair(Real* run, long long length, long long at, double radius, Pair direction) {
  if (at >= 0 && at < length) run[at] = Real(radius * direction.even);
  if (at + 1 < length) run[at + 1] = Real(radius * direction.odd);
}

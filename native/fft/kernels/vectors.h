// Portable vectors of Scalar, and their shuffles. Part of kernels.cpp.

typedef Scalar Real __attribute__((vector_size(kVectorBytes)));
constexpr int kLanes = kVectorBytes / sizeof(Scalar);
constexpr int kNarrow = 16 / sizeof(Scalar);  // x86 shuffles most cheaply among so many lanes
using Lanes = std::make_integer_sequence<int, kLanes>;

DEVICE Real broadcast(Scalar x) { return x - Real{}; }

// Reads are volatile, since GCC would otherwise repeat them for each use. That makes butterflies wait for the cache.
DEVICE Real once(const volatile Real* slot) { return *slot; }

// `Pick::of(lane)` counts through the lanes of a, and then those of b.
template <class Pick, int... kLane>
DEVICE Real shuffle(Real a, Real b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::of(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::of(kLane)...});
#endif
}

// Replaces a and b by the two halves of a permutation of both.
template <template <int, int> class Pick, int kSize>
DEVICE void permute(Real& a, Real& b) {
  const Real first = shuffle<Pick<kSize, 0>>(a, b, Lanes());
  b = shuffle<Pick<kSize, 1>>(a, b, Lanes()), a = first;
}

// Within each block of that size: a0 b0 a1 b1 ...
template <int kSize, int kHalf>
struct Zip {
  static constexpr int of(int i) { return i / kSize * kSize + (kHalf * kSize + i % kSize) / 2 + i % 2 * kLanes; }
};

// The inverse.
template <int kSize, int kHalf>
struct Unzip {
  static constexpr int of(int i) {
    const int at = i % kSize * 2 + kHalf;
    return i / kSize * kSize + at % kSize + at / kSize * kLanes;
  }
};

// The odd blocks of a change places with the even blocks of b.
template <int kSize, int kHalf>
struct Trade {
  static constexpr int of(int i) { return i / kSize % 2 ? i + kLanes - !kHalf * kSize : i + kHalf * kSize; }
};

// The line in each lane of a full tile. In this order, complex numbers come apart with the cheapest shuffles.
struct LineInLane {
  static constexpr int of(int lane) { return Unzip<kNarrow, 0>::of(lane) / 2; }
};
struct LaneOfLine {
  static constexpr int of(int line) {
    constexpr int kPair = kNarrow / 2;
    return line % (kLanes / 2) / kPair * kNarrow + line / (kLanes / 2) * kPair + line % kPair;
  }
};

template <int kSize = 1>
DEVICE void transpose(Real (&v)[kLanes]) {
  if constexpr (kSize < kLanes) {
    constexpr int kApart = kSize < kNarrow ? kNarrow / 2 / kSize : kSize;
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      if (i & kApart) continue;
      if constexpr (kSize < kNarrow)
        permute<Zip, kNarrow>(v[i], v[i + kApart]);
      else
        permute<Trade, kSize>(v[i], v[i + kApart]);
    }
    transpose<2 * kSize>(v);
  }
}

// Arrays need no alignment, not even that of their elements.
template <class Stored>
struct Memory {
  typedef Stored Number __attribute__((aligned(1), may_alias));
  typedef Stored Vector __attribute__((vector_size(kLanes * sizeof(Stored)), aligned(1), may_alias));

  static DEVICE Real read(const char* at) { return __builtin_convertvector(*(const volatile Vector*)at, Real); }
  static DEVICE void write(char* at, Real v) { *(Vector*)at = __builtin_convertvector(v, Vector); }
  static DEVICE Number& number(char* at) { return *(Number*)at; }
};

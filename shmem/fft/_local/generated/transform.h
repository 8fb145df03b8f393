// One transform: the FFT, and all that is folded into its loads and stores.

// What lies between an array and the FFT.
enum Mapping {
  kPlain,      // nothing but dropped modes
  kHalf,       // a real transform of even length, as a complex one of half that
  kHermitian,  // half a spectrum, of which the FFT needs the whole
  kTable,      // a cosine or sine transform: each value is a weighted sum of one or two others
};

// A row of a table in vendor/tables.py. A negative source is absent.
struct Terms {
  Complex weights[2];
  alignas(sizeof(Complex)) Index sources;  // two of 32 bits
};

template <int kTerms, class Get>
DEVICE Complex weighted_sum(const Terms* row, Get get) {
  const Index sources = read_table(&row->sources);
  Complex sum = {0, 0};
#pragma unroll
  for (int t = 0; t < kTerms; ++t)
    if (const int source = int(sources >> 32 * t); source >= 0) sum = sum + get(source) * read_table(row->weights + t);
  return sum;
}

// Mode k of a spectrum that holds only the kept modes.
template <class Line, class Get>
DEVICE Complex get_mode(Get get, unsigned k) {
  if (Line::kDropFrom == Line::kDropTo || k < Line::kDropFrom) return get(k);
  return k >= Line::kDropTo ? get(k - Line::kShift) : Complex{0, 0};
}

template <class Line, class Put>
DEVICE void put_mode(Put put, unsigned k, Complex value) {
  const bool is_kept = Line::kDropFrom == Line::kDropTo || k < Line::kDropFrom || k >= Line::kDropTo;
  if (is_kept || (Line::kZeroNyquist && k == Line::kDropFrom))
    put(k < Line::kDropTo ? k : k - Line::kShift, is_kept ? value : Complex{0, 0});
}

// The inverse FFT is the forward one with real and imaginary parts swapped before and after.
template <class Line>
DEVICE Complex oriented(Complex value) {
  return Line::kInverseFft ? Complex{value.im, value.re} : value;
}

template <class Line, class Get>
DEVICE Complex fft_input(const Complex* constants, Get get, unsigned i) {
  if constexpr (Line::kLoad == kTable) {
    return weighted_sum<Line::kLoadTerms>(reinterpret_cast<const Terms*>(constants + Line::kLoadTable) + i, get);
  } else if constexpr (Line::kLoad == kHalf) {
    Complex low = get_mode<Line>(get, i), high = conjugate(get_mode<Line>(get, Line::kLength - i));
    if (i == 0) low.im = high.im = 0;  // as in NumPy
    return low + high + (low - high) * read_table(constants + Line::kLoadTable + i);
  } else if constexpr (Line::kLoad == kHermitian) {
    const bool is_mirrored = 2 * i > Line::kLength;
    const Complex value = get_mode<Line>(get, is_mirrored ? Line::kLength - i : i);
    return {value.re, i == 0 || 2 * i == Line::kLength ? 0 : is_mirrored ? -value.im : value.im};
  } else {
    return Line::kInverseFft ? get_mode<Line>(get, i) : get(i);
  }
}

// Reads the line with get(index).
template <class Line, class Get>
DEVICE void load_line(const Worker<Line>& worker, Complex* v, const Complex* constants, Get get) {
  Stage<Line, 0>::inputs(worker, [&](int r, unsigned i) { v[r] = oriented<Line>(fft_input<Line>(constants, get, i)); });
}

// The FFT. Results that are yet to be combined with others are left in shared memory.
template <class Line, bool kBusy, int kFields = 1>
DEVICE void transform_line(const Worker<Line>& worker, Complex* v, const Complex* constants) {
  run_stages<Line, kBusy, kFields>(worker, v, constants + Line::kTwiddles);
  if constexpr (Line::kStore != kPlain) {
    __syncthreads();
    const auto write = [](Complex& z, int at) { tile[at] = oriented<Line>(z); };
    Stage<Line, Line::kStages - 1>::outputs(worker, in_each_field<kFields, Line::kStages - 1>(worker, v, write));
    __syncthreads();
  }
}

// Writes the line with put(index, value).
template <class Line, class Put>
DEVICE void store_line(const Worker<Line>& worker, const Complex* v, const Complex* constants, Put put) {
  const auto result = [&](unsigned k) { return tile[worker.slot(k)]; };
  const Complex* table = constants + Line::kStoreTable;
  if constexpr (Line::kStore == kTable) {
    worker.template share<Line::kResults>([&](int, unsigned k) {
      put(k, weighted_sum<Line::kStoreTerms>(reinterpret_cast<const Terms*>(table) + k, result));
    });
  } else if constexpr (Line::kStore == kHalf) {
    worker.template share<Line::kResults>([&](int, unsigned k) {
      const bool is_end = k == 0 || k == Line::kLength;
      const Complex low = result(is_end ? 0 : k), high = conjugate(result(is_end ? 0 : Line::kLength - k));
      put_mode<Line>(put, k, (low + high + (low - high) * read_table(table + k)) * Real(0.5));
    });
  } else {
    Stage<Line, Line::kStages - 1>::outputs(worker, [&](int r, unsigned k) {
      if constexpr (Line::kInverseFft)
        put(k, oriented<Line>(v[r]));
      else
        put_mode<Line>(put, k, v[r]);
    });
  }
}

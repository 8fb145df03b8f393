// One transform: the FFT, and all that is folded into its loads and stores.

// What lies between an array and the FFT.
//
// A line of n1 * n2 points can be split into two passes. The first transforms n2 interleaved parts of length n1, and
// writes each in a row. The second transforms the n1 interleaved parts of that array in place.
enum Mapping {
  kPlain,      // nothing but dropped modes, and the zeros beyond the support
  kHalf,       // a real transform of even length, as a complex one of half that
  kHermitian,  // half a spectrum, of which the FFT needs the whole
  kTable,      // a cosine or sine transform: each value is a weighted sum of one or two others
  kBetween,    // the array between the two passes of a split line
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

// Whether a point of the grid is stored.
template <class Line>
DEVICE bool is_supported(unsigned i) {
  return Line::kSupport == Line::kWhole || i < Line::kSupport;
}

// Whether a result is a sum of several of the FFT's.
template <class Line>
constexpr bool kCombines = Line::kStore == kHalf || Line::kStore == kTable;

// The inverse FFT is the forward one with real and imaginary parts swapped before and after.
template <class Line>
DEVICE Complex oriented(Complex value) {
  return Line::kInverseFft ? Complex{value.im, value.re} : value;
}

// Input i of a real inverse transform's FFT, from the modes i and kWhole - i.
template <class Line>
DEVICE Complex from_half(const Complex* constants, Complex low, Complex mirrored, unsigned i) {
  Complex high = conjugate(mirrored);
  if (i == 0) low.im = high.im = 0;  // as in NumPy
  return low + high + (low - high) * read_table(constants + Line::kLoadTable + i);
}

template <class Line, class Get>
DEVICE Complex fft_input(const Complex* constants, Get get, unsigned i) {
  if constexpr (Line::kLoad == kTable) {
    return weighted_sum<Line::kLoadTerms>(reinterpret_cast<const Terms*>(constants + Line::kLoadTable) + i, get);
  } else if constexpr (Line::kLoad == kBetween) {
    return get(i) * read_table(constants + Line::kLoadTable + i);
  } else if constexpr (Line::kLoad == kHalf) {
    return from_half<Line>(constants, get_mode<Line>(get, i), get_mode<Line>(get, Line::kWhole - i), i);
  } else if constexpr (Line::kLoad == kHermitian) {
    const bool is_mirrored = 2 * i > Line::kWhole;
    const Complex value = get_mode<Line>(get, is_mirrored ? Line::kWhole - i : i);
    return {value.re, i == 0 || 2 * i == Line::kWhole ? 0 : is_mirrored ? -value.im : value.im};
  } else {
    return Line::kInverseFft ? get_mode<Line>(get, i) : is_supported<Line>(i) ? get(i) : Complex{0, 0};
  }
}

// Reads the line with get(index).
template <class Line, class Get>
DEVICE void load_line(const Worker<Line>& worker, Complex* v, const Complex* constants, Get get) {
  Stage<Line, 0>::inputs(
      worker, [&](int r, unsigned i) { v[r] = oriented<Line>(fft_input<Line>(constants, get, worker.whole(i))); });
}

// The FFT. Results that are yet to be combined with others are left in shared memory.
template <class Line, bool kBusy, int kFields = 1>
DEVICE void transform_line(const Worker<Line>& worker, Complex* v, const Complex* constants) {
  run_stages<Line, kBusy, kFields>(worker, v, constants + Line::kTwiddles);
  if constexpr (kCombines<Line> && Line::kParts == 1) {
    __syncthreads();
    const auto write = [](Complex& z, int at) { tile[at] = oriented<Line>(z); };
    Stage<Line, Line::kStages - 1>::outputs(worker, in_each_field<kFields, Line::kStages - 1>(worker, v, write));
    __syncthreads();
  }
}

// Calls visit(register, index, value) for the FFT's own results.
template <class Line, class Visit>
DEVICE void each_output(const Worker<Line>& worker, const Complex* v, Visit visit) {
  Stage<Line, Line::kStages - 1>::outputs(worker, [&](int r, unsigned k) {
    visit(r, Line::kStore == kBetween ? worker.part * Line::kLength + k : worker.whole(k), oriented<Line>(v[r]));
  });
}

// The most results that a thread has.
template <class Line>
constexpr int kMostResults =
    kCombines<Line> ? ((Line::kResults - 1) / Line::kParts) / Line::kThreads + 1 : Line::kValues;

// Calls visit(number, index, value) for the results that are stored. output(k) is the FFT's, if they combine those.
template <class Line, class Output, class Visit>
DEVICE void each_result(const Worker<Line>& worker, const Complex* v, const Complex* constants, Output output,
                        Visit visit) {
  const Complex* table = constants + Line::kStoreTable;
  const auto numbered = [&](int n) { return [&visit, n](unsigned k, Complex z) { visit(n, k, z); }; };
  if constexpr (kCombines<Line>) {
    worker.template share<(Line::kResults - 1) / Line::kParts + 1>([&](int n, unsigned i) {
      const unsigned k = worker.whole(i);
      if (Line::kResults % Line::kParts != 0 && k >= Line::kResults) return;
      if constexpr (Line::kStore == kTable) {
        visit(n, k, weighted_sum<Line::kStoreTerms>(reinterpret_cast<const Terms*>(table) + k, output));
      } else {
        const bool is_end = k == 0 || k == Line::kWhole;
        const Complex low = output(is_end ? 0 : k), high = conjugate(output(is_end ? 0 : Line::kWhole - k));
        put_mode<Line>(numbered(n), k, (low + high + (low - high) * read_table(table + k)) * Real(0.5));
      }
    });
  } else {
    each_output(worker, v, [&](int r, unsigned k, Complex z) {
      if constexpr (Line::kStore == kPlain && !Line::kInverseFft)
        put_mode<Line>(numbered(r), k, z);
      else if (Line::kStore == kBetween || is_supported<Line>(k))
        visit(r, k, z);
    });
  }
}

// The outputs that `transform_line` has left in shared memory.
template <class Line>
DEVICE auto in_tile(const Worker<Line>& worker) {
  return [=](unsigned k) { return tile[worker.slot(k)]; };
}

// Writes the line with put(index, value).
template <class Line, class Put>
DEVICE void store_line(const Worker<Line>& worker, const Complex* v, const Complex* constants, Put put) {
  each_result(worker, v, constants, in_tile(worker), [&](int, unsigned k, Complex z) { put(k, z); });
}

// Writes the line with write(locate(index), value). With `kTogether` all loads come before the first store.
//
// AMD counts loads and stores in one queue, so the wait for a table would also be one for the earlier stores, and a
// wavefront would have a single one on the link.
template <bool kTogether, class Line, class Output, class Locate, class Write>
DEVICE void store_located(const Worker<Line>& worker, const Complex* v, const Complex* constants, Output output,
                          Locate locate, Write write) {
  if constexpr (kTogether) {
    decltype(locate(0)) places[kMostResults<Line>] = {};
    Complex values[kMostResults<Line>] = {};
    bool exists[kMostResults<Line>] = {};
    each_result(worker, v, constants, output,
                [&](int n, unsigned k, Complex z) { places[n] = locate(k), values[n] = z, exists[n] = true; });
#pragma unroll
    for (int n = 0; n < kMostResults<Line>; ++n) settle(places[n], values[n]);
#pragma unroll
    for (int n = 0; n < kMostResults<Line>; ++n)
      if (exists[n]) write(places[n], values[n]);
  } else {
    each_result(worker, v, constants, output, [&](int, unsigned k, Complex z) { write(locate(k), z); });
  }
}

// The FFT of a tile of lines by one block: Stockham stages in registers, with shared memory between them.
//
// `Line` is a struct from the generator. It has the transform's length and radices, and the shape of the tile.

extern __shared__ Complex tile[];

// Tells the compiler a bound, from which it often knows the piece or the mode that an index belongs to.
template <unsigned kBound>
DEVICE unsigned below(unsigned number) {
#if defined(__CUDA_ARCH__) || defined(__AMDGCN__)
  __builtin_assume(number < kBound);
#endif
  return number;
}

// A thread's line of the tile, and its number among that line's threads.
// Neighbouring threads take neighbouring addresses: lines that lie side by side, or the elements of one line.
template <class Line>
struct Worker {
  unsigned line, number, start = 0;
  unsigned part = 0;  // which of a split line's parts its line is

  DEVICE explicit Worker(unsigned thread = threadIdx.x, bool across = Line::kAcross) {
    if (!Line::kHasIdleThreads) thread = below<Line::kLines * Line::kThreads>(thread);
    line = across ? thread % Line::kLines : thread / Line::kThreads;
    number = across ? thread / Line::kLines : thread % Line::kThreads;
    if (Line::kHasIdleThreads && thread >= Line::kLines * Line::kThreads) line = 0, number = 1 << 20;
  }

  // The worker that this thread is in the last stage. A line that turns is read across and written along.
  DEVICE Worker at_end() const { return Line::kTurns ? Worker(threadIdx.x, false) : *this; }

  // The index in the whole line of its element i. The parts interleave.
  DEVICE unsigned whole(unsigned i) const {
    return Line::kParts > 1 ? i * Line::kParts + below<Line::kParts>(part) : i;
  }

  // The same thread in a further tile, which lies behind this one in shared memory.
  DEVICE Worker beyond(int tiles) const {
    Worker twin = *this;
    twin.start += tiles * Line::kLines * Line::kSlots;
    return twin;
  }

  // Where element i of its line lies in shared memory after a stage. Gaps keep threads off each other's banks.
  template <int kStage = Line::kStages - 1>
  DEVICE int slot(unsigned i) const {
    constexpr unsigned kEvery = Line::kGapEvery[kStage], kGap = Line::kGaps[kStage];
    if constexpr (kGap > 0) i += i / kEvery * kGap;
    return start + (Line::kAcross && !Line::kTurns ? i * Line::kLines + line : line * Line::kSlots + i);
  }

  // Calls visit(index) for one of its share of so many indices, if it has that one.
  template <int kCount, class Visit>
  DEVICE void take(int round, Visit visit) const {
    const unsigned index = number + round * Line::kThreads;
    if ((!Line::kHasIdleThreads && (round + 1) * Line::kThreads <= kCount) || index < kCount) visit(index);
  }

  // Calls visit(round, index) for its share of so many indices.
  template <int kCount, class Visit>
  DEVICE void share(Visit visit) const {
#pragma unroll
    for (int round = 0; round * Line::kThreads < kCount; ++round)
      take<kCount>(round, [&](unsigned index) { visit(round, index); });
  }
};

template <class Line, int kStage>
struct Stage {
  static constexpr int kRadix = Line::kRadices[kStage], kSpan = Line::kSpans[kStage];
  static constexpr int kButterflies = Line::kLength / kRadix;
  static constexpr int kRounds = (kButterflies + Line::kThreads - 1) / Line::kThreads;

  // The indices in the line of a butterfly's legs.
  DEVICE static unsigned input(unsigned butterfly, int leg) { return butterfly + leg * kButterflies; }
  DEVICE static unsigned output(unsigned butterfly, int leg) {
    return (kSpan == kButterflies ? butterfly : butterfly / kSpan * kSpan * kRadix + butterfly % kSpan) + leg * kSpan;
  }

  // Both call visit(register, index in the line).
  template <class Visit>
  DEVICE static void inputs(const Worker<Line>& worker, Visit visit) {
    worker.template share<kButterflies>([&](int round, unsigned butterfly) {
#pragma unroll
      for (int r = 0; r < kRadix; ++r) visit(round * kRadix + r, input(butterfly, r));
    });
  }

  template <class Visit>
  DEVICE static void outputs(const Worker<Line>& worker, Visit visit) {
    worker.template share<kButterflies>([&](int round, unsigned butterfly) {
#pragma unroll
      for (int r = 0; r < kRadix; ++r) visit(round * kRadix + r, output(butterfly, r));
    });
  }

  template <int kFields>
  DEVICE static void compute(const Worker<Line>& worker, Complex* v, const Complex* twiddles) {
    worker.template share<kButterflies>([&](int round, unsigned butterfly) {
#pragma unroll
      for (int field = 0; field < kFields; ++field) {
        Complex* legs = v + field * Line::kValues + round * kRadix;
        if constexpr (kStage > 0) {
          const Complex* own = twiddles + butterfly % kSpan;
#pragma unroll
          for (int r = 1; r < kRadix; ++r) legs[r] = legs[r] * read_table(own + r * kSpan);
        }
        dft<kRadix>(legs);
      }
    });
  }
};

// A visitor that calls move(value, its slot after that stage) for each field.
template <int kFields, int kStage, class Line, class Move>
DEVICE auto in_each_field(const Worker<Line>& worker, Complex* v, Move move) {
  return [=](int r, unsigned i) {
#pragma unroll
    for (int field = 0; field < kFields; ++field)
      move(v[field * Line::kValues + r], worker.beyond(field).template slot<kStage>(i));
  };
}

// Takes the inputs of the first stage to the outputs of the last. `kBusy`: others may still read shared memory.
// Several fields share the twiddles and the barriers. Each has `kValues` of `v`, and a tile of its own.
template <class Line, bool kBusy, int kFields, int kStage = 0>
DEVICE void run_stages(const Worker<Line>& worker, Complex* v, const Complex* twiddles) {
  using This = Stage<Line, kStage>;
  This::template compute<kFields>(worker, v, twiddles);
  if constexpr (kStage + 1 < Line::kStages) {
    const Worker<Line> next = kStage + 2 == Line::kStages ? worker.at_end() : worker;
    const auto pass = [&](auto write, auto read) {
      This::outputs(worker, in_each_field<kFields, kStage>(worker, v, write));
      __syncthreads();
      Stage<Line, kStage + 1>::inputs(next, in_each_field<kFields, kStage>(next, v, read));
    };
    if (kBusy) __syncthreads();
    if constexpr (Line::kInHalves) {  // real parts, then imaginary ones, in half the memory
      Real* halves = reinterpret_cast<Real*>(tile);
      pass([=](Complex& z, int at) { halves[at] = z.re; }, [=](Complex& z, int at) { z.re = halves[at]; });
      __syncthreads();
      pass([=](Complex& z, int at) { halves[at] = z.im; }, [=](Complex& z, int at) { z.im = halves[at]; });
    } else {
      pass([](Complex& z, int at) { tile[at] = z; }, [](Complex& z, int at) { z = tile[at]; });
    }
    run_stages<Line, true, kFields, kStage + 1>(next, v, twiddles);
  }
}

// The forms of a fused kernel's phase. `Phase` is a struct from the generator: one thread's place in the arrays, with
// the function's pointwise work as `point`. `In` and `Out` are the lines before and after that work.

// A number's place in a transpose: see `Route` in kernel_text.py.
struct alignas(16) Piece {
  Index address;
  unsigned width, field;
};

// Two points of a real field, which the FFT takes as one complex number.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T at[2];
};

// NVIDIA's cache hints keep the user's arrays from evicting the ring.
#if defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
template <class T>
using Word =
    typename np::Choice<sizeof(T) == 4, float, typename np::Choice<sizeof(T) == 8, float2, float4>::Type>::Type;

DEVICE Piece read_table(const Piece* p) { return np::reinterpret<Piece>(__ldg(reinterpret_cast<const uint4*>(p))); }
template <class T>
DEVICE T load_once(const T* p) {
  if constexpr (sizeof(T) < 4 || sizeof(T) > 16)
    return *p;
  else
    return np::reinterpret<T>(__ldcs(reinterpret_cast<const Word<T>*>(p)));
}
template <class T>
DEVICE void store_once(T* p, T value) {
  if constexpr (sizeof(T) < 4 || sizeof(T) > 16)
    *p = value;
  else
    __stcs(reinterpret_cast<Word<T>*>(p), np::reinterpret<Word<T>>(value));
}
#else
template <class T>
DEVICE T load_once(const T* p) {
  return *p;
}
template <class T>
DEVICE void store_once(T* p, T value) {
  *p = value;
}
#endif

// For slots that an earlier launch has written, and that a later one or the ring's next phase reads.
DEVICE Complex read_cached(const Complex* p) { return *p; }
DEVICE Complex read_cached(const Real* p) { return {*p, 0}; }
DEVICE void write_cached(Complex* p, Complex v) { *p = v; }
DEVICE void write_cached(Real* p, Complex v) { *p = v.re; }

// Thread 0 gets the fold of all threads' values, which always meet in the same order.
template <int kThreads, class T, class Fold>
DEVICE T fold_block(T value, Fold fold) {
  constexpr int kLanes = kThreads < 16 ? kThreads : 16;
  T* const values = reinterpret_cast<T*>(tile);
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < kLanes) {
    for (int other = threadIdx.x + kLanes; other < kThreads; other += kLanes) value = fold(value, values[other]);
    values[threadIdx.x] = value;
  }
  __syncthreads();
  if (threadIdx.x == 0)
    for (int other = 1; other < kLanes; ++other) value = fold(value, values[other]);
  return value;
}

// Pointwise work has branches and stores, past which no compiler moves a load. So a thread first fetches what several
// points need, and then works on them. at(n, visit) calls visit(index) for the nth of its points, if it has that one.
template <int kCount, class Work, class At, class Fetch, class Use>
DEVICE void in_rounds(At at, Fetch fetch, Use use) {
#pragma unroll
  for (int first = 0; first < kCount; first += Work::kRounds) {
    typename Work::Fetched fetched[Work::kRounds] = {};
#pragma unroll
    for (int n = 0; n < Work::kRounds; ++n)
      if (first + n < kCount) at(first + n, [&](unsigned index) { fetch(index, fetched[n]); });
#pragma unroll
    for (int n = 0; n < Work::kRounds; ++n)
      if (first + n < kCount) at(first + n, [&](unsigned index) { use(first + n, index, fetched[n]); });
  }
}

// The same for the values of a stage, by their indices in the whole line, before it or after it.
template <class Line, int kStage, bool kAfter, class Work, class Fetch, class Use>
DEVICE void in_rounds_of(const Worker<Line>& worker, Fetch fetch, Use use) {
  typedef Stage<Line, kStage> This;
  const auto at = [&](int r, auto visit) {
    worker.template take<This::kButterflies>(r / This::kRadix, [&](unsigned butterfly) {
      const int leg = r % This::kRadix;
      visit(worker.whole(kAfter ? This::output(butterfly, leg) : This::input(butterfly, leg)));
    });
  };
  in_rounds<This::kRounds * This::kRadix, Work>(at, fetch, use);
}

// An index of the FFT, on the grid or among all modes.
template <class Line, bool kOnGrid>
struct Point {
  bool is_kept, is_stored;
  unsigned place;  // among those that are stored

  DEVICE explicit Point(unsigned k)
      : is_kept(kOnGrid ? is_supported<Line>(k)
                        : Line::kDropFrom == Line::kDropTo || k < Line::kDropFrom || k >= Line::kDropTo),
        is_stored(is_kept || (!kOnGrid && Line::kZeroNyquist && k == Line::kDropFrom)),
        place(kOnGrid || k < Line::kDropTo ? k : k - Line::kShift) {}
};

// The phase's worker for a line.
template <class Line, class Phase>
DEVICE Worker<Line> worker_of(const Phase& phase) {
  Worker<Line> worker;
  worker.part = phase.part;
  return worker;
}

template <class Phase, class Line>
DEVICE void write_field(const Phase& phase, unsigned field, const Worker<Line>& worker, const Complex* v) {
  const auto locate = [&](unsigned k) { return phase.locate(field, k); };
  const auto write = [&](auto* place, Complex z) { phase.write(place, z); };
  if (phase.exists) store_located<Phase::kLocatesFirst>(worker, v, phase.c.constants, in_tile(worker), locate, write);
}

// No transform.
template <class Phase, class Context>
DEVICE void pointwise(const Context& context, const Task& task) {
  typedef typename Phase::Work0 Work;
  typename Phase::Totals totals;
  const auto fetch = [&](unsigned line, auto& fetched) { Phase(context, task, line).fetch(0, fetched); };
  const auto use = [&](int, unsigned line, auto& fetched) {
    Phase(context, task, line).point(0, Work(), fetched, nullptr, nullptr, totals);
  };
  const auto at = [&](int n, auto visit) {
    if (const unsigned line = n * Phase::kThreads + threadIdx.x; Phase(context, task, line).exists) visit(line);
  };
  in_rounds<Work::kRounds, Work>(at, fetch, use);
  totals.store(context, task);
}

// A block transforms one field, which it reads, or computes as it loads.
template <class Phase, class Context>
DEVICE void by_field(const Context& context, const Task& task) {
  typedef typename Phase::Out Line;
  typedef Point<Line, !Line::kInverseFft> Input;
  const Phase phase(context, task, Worker<Line>().line);
  const auto worker = worker_of<Line>(phase);
  Complex v[Line::kValues];
  if constexpr (Phase::kOut == 0) {
    load_line(worker, v, context.constants, [&](unsigned i) { return phase.read(phase.field, i); });
  } else {
    phase.choose([&](auto work) {
      phase.begin(work);
      const auto fetch = [&](unsigned k, auto& fetched) {
        if (const Input at(k); at.is_kept) phase.fetch(at.place, fetched);
      };
      in_rounds_of<Line, 0, false, decltype(work)>(worker, fetch, [&](int r, unsigned k, auto& fetched) {
        typename Phase::Totals none;
        Complex out = {};
        if (const Input at(k); at.is_kept) phase.point(at.place, work, fetched, nullptr, &out, none);
        v[r] = oriented<Line>(out);
      });
    });
  }
  transform_line<Line, Phase::kBusy>(worker, v, context.constants);
  write_field(phase, phase.field, worker, v);
}

template <int kFirst, class Phase, class Line>
DEVICE void transform_incoming(const Phase& phase, const Worker<Line>& worker, Complex* v, const Complex* constants) {
  constexpr int kFields = Phase::kIn - kFirst < Phase::kTogether ? Phase::kIn - kFirst : Phase::kTogether;
  Stage<Line, 0>::inputs(worker, [&](int r, unsigned i) {
#pragma unroll
    for (int field = kFirst; field < kFirst + kFields; ++field) {
      const auto get = [&](unsigned k) { return phase.read(field, k); };
      v[field * Line::kValues + r] = oriented<Line>(fft_input<Line>(constants, get, worker.whole(i)));
    }
  });
  transform_line<Line, Phase::kBusy || kFirst != 0, kFields>(worker, v + kFirst * Line::kValues, constants);
  if constexpr (kFirst + kFields < Phase::kIn) transform_incoming<kFirst + kFields>(phase, worker, v, constants);
}

template <int kFirst, class Phase, class Line>
DEVICE void transform_outgoing(const Phase& phase, const Worker<Line>& worker, Complex* v, const Complex* constants) {
  constexpr int kFields = Phase::kOut - kFirst < Phase::kTogether ? Phase::kOut - kFirst : Phase::kTogether;
  transform_line<Line, true, kFields>(worker, v + kFirst * Line::kValues, constants);
#pragma unroll
  for (int field = kFirst; field < kFirst + kFields; ++field)
    write_field(phase, field, worker.beyond(field - kFirst), v + field * Line::kValues);
  if constexpr (kFirst + kFields < Phase::kOut) transform_outgoing<kFirst + kFields>(phase, worker, v, constants);
}

// A thread holds the same points of all fields. The radices of `Out` are those of `In` reversed, so these are the very
// points that it needs next.
template <class Phase, class Context>
DEVICE void in_registers(const Context& context, const Task& task) {
  typedef typename Phase::In In;
  typedef typename Phase::Out Out;
  constexpr int kIn = Phase::kIn, kOut = Phase::kOut, kFields = kIn > kOut ? kIn : kOut;
  const Phase phase(context, task, Worker<In>().line);
  const auto worker = worker_of<In>(phase);
  typename Phase::Totals totals;
  Complex v[kFields * In::kValues];
  transform_incoming<0>(phase, worker, v, context.constants);
  typename Phase::Work0 work;
  phase.begin(work);
  const auto fetch = [&](unsigned k, auto& fetched) {
    if (const Point<In, In::kInverseFft> at(k); at.is_stored) phase.fetch(at.place, fetched);
  };
  const auto use = [&](int r, unsigned k, auto& fetched) {
    const Point<In, In::kInverseFft> at(k);
    Complex in[kIn], out[kFields] = {};
#pragma unroll
    for (int f = 0; f < kIn; ++f) in[f] = at.is_kept ? oriented<In>(v[f * In::kValues + r]) : Complex{};
    if (at.is_stored) phase.point(at.place, work, fetched, in, out, totals);
#pragma unroll
    for (int f = 0; f < kOut; ++f) v[f * In::kValues + r] = at.is_kept ? oriented<Out>(out[f]) : Complex{};
  };
  // A line that does not exist stands on one that does, which it may read.
  if (phase.exists || !Phase::kHasSinks) in_rounds_of<In, In::kStages - 1, true, decltype(work)>(worker, fetch, use);
  if constexpr (kOut > 0) transform_outgoing<0>(phase, worker_of<Out>(phase), v, context.constants);
  totals.store(context, task);
}

// Hides that a loop's rounds have the same number, or compilers would keep all their addresses and twiddles.
DEVICE unsigned anew(unsigned number) {
#if defined(__AMDGCN__)
  asm volatile("" : "+v"(number));
#else
  asm volatile("" : "+r"(number));
#endif
  return number;
}

// Shared memory holds the points of all fields, one field behind the other, and all threads share the work on them.
// `kTogether` fields are transformed at once, each by threads of its own. Their tiles lie over the points of the
// fields that are yet to come in, or have gone out.
template <class Phase, class Context>
DEVICE void in_shared_memory(const Context& context, const Task& task) {
  typedef typename Phase::In In;
  typedef typename Phase::Out Out;
  typedef typename Phase::Work0 Work;
  constexpr int kIn = Phase::kIn, kOut = Phase::kOut, kFields = kIn > kOut ? kIn : kOut, kTogether = Phase::kTogether;
  constexpr unsigned kGroup = In::kLines * In::kThreads, kField = In::kLines * Phase::kPitch;
  constexpr bool kApart = kIn > 0 && kCombines<In>;  // the FFT's results are still read as the points are written
  const unsigned group = threadIdx.x / kGroup;
  const Worker<In> own(threadIdx.x % kGroup);
  const Phase phase(context, task, own.line);
  typename Phase::Totals totals;
  const auto point = [&](unsigned field, unsigned k) -> Complex& {
    return tile[field * kField + (In::kAcross ? k * In::kLines + own.line : own.line * Phase::kPitch + k)];
  };
  const auto worker_for = [&](auto plain, unsigned first, unsigned fields) {
    typedef decltype(plain) Line;
    const unsigned thread = fields > kTogether ? anew(threadIdx.x % kGroup) : threadIdx.x % kGroup;
    Worker<Line> worker(!Line::kHasIdleThreads || (group < kTogether && first + group < fields) ? thread : kGroup);
    worker.start = (kApart ? kFields : first) * kField * (1 + Line::kInHalves);
    return worker.beyond(group);
  };

  if constexpr (kIn > 0) {
#pragma unroll 1
    for (int first = 0; first < kIn; first += kTogether) {
      const auto worker = worker_for(In(), first, kIn);
      Complex v[In::kValues];
      load_line(worker, v, context.constants, [&](unsigned i) { return phase.read(first + group, i); });
      transform_line<In, Phase::kBusy || (kApart && kIn > kTogether)>(worker, v, context.constants);
      if (!kApart) __syncthreads();
      store_line(worker, v, context.constants, [&](unsigned k, Complex z) { point(first + group, k) = z; });
    }
  }
  if (kIn > 0 || Phase::kBusy) __syncthreads();

  Work work;
  phase.begin(work);
  constexpr unsigned kStep = kTogether * In::kThreads;
  const unsigned start = phase.exists && group < kTogether ? own.number + group * In::kThreads : Phase::kPoints;
#pragma unroll 1
  for (unsigned first = start; first < Phase::kPoints; first += Work::kRounds * kStep) {
    const auto at = [&](int n, auto visit) {
      if (Phase::kPoints % (Work::kRounds * kStep) == 0 || first + n * kStep < Phase::kPoints) visit(first + n * kStep);
    };
    const auto fetch = [&](unsigned k, auto& fetched) { phase.fetch(k, fetched); };
    in_rounds<Work::kRounds, Work>(at, fetch, [&](int, unsigned k, auto& fetched) {
      Complex in[kFields], out[kFields];
#pragma unroll
      for (int f = 0; f < kIn; ++f) in[f] = point(f, k);
      phase.point(k, work, fetched, in, out, totals);
#pragma unroll
      for (int f = 0; f < kOut; ++f) point(f, k) = out[f];
    });
  }

  if constexpr (kOut > 0) {
    __syncthreads();
#pragma unroll 1
    for (int first = (kOut - 1) / kTogether * kTogether; first >= 0; first -= kTogether) {
      const auto worker = worker_for(Out(), first, kOut);
      Complex v[Out::kValues];
      load_line(worker, v, context.constants, [&](unsigned k) { return point(first + group, k); });
      transform_line<Out, true>(worker, v, context.constants);
      write_field(phase, first + group, worker, v);
    }
  }
  totals.store(context, task);
}

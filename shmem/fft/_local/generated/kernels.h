// The three kinds of kernel. The generator's entry point calls one of them.

struct Phase {
  Nest nest;
  Side source, result;
};

// A kernel's one argument. launches.py fills it, word by word.
struct Launch {
  char* result;
  const char* source;
  const unsigned* verdict;
  const Index* peers;
  const char* factors;
  Side factor;
  Index factor_is_real;
  const Complex* constants;
  const Route* routes;
  double scale;
  Phase phases[2];
  Index planes, lag, slots, slot_elements;  // of the ring
  unsigned long long* tickets;              // and behind them, the counters of the planes
  Complex* ring;
};

struct Arrays {
  char* result;
  const char *source, *factor;
  const Complex* constants;
  Routes routes;  // of the one side that is routed
};

// After a failed verdict, or a wait that gave up, the peers' memory is not ours to touch.
DEVICE bool may_run(const unsigned* verdict) { return !verdict || !(verdict[0] | verdict[1]); }

template <class Line>
DEVICE Position position_of(const Worker<Line>& worker, const Phase& phase, unsigned tile_number) {
  return Position(phase.nest, tile_number * Line::kLines + worker.line);
}

// Only complex arrays are routed. One branch for the whole line keeps its loads together.
template <class Line, bool kRouted = false>
DEVICE void load_from_source(const Worker<Line>& worker, Complex* v, const Arrays& arrays, const Phase& phase,
                             const Position& position) {
  typedef const typename Line::Source Source;
  if constexpr (!kRouted && sizeof(Source) == sizeof(Complex))
    if (phase.source.is_routed) return load_from_source<Line, true>(worker, v, arrays, phase, position);
  const Addresses<Source, kRouted> at((Source*)arrays.source, phase.source, position, arrays.routes);
  load_line(worker, v, arrays.constants, [&](unsigned i) { return read_once(at(i)); });
}

template <class Line, bool kRouted = false>
DEVICE void store_to_result(const Worker<Line>& worker, const Complex* v, const Arrays& arrays, const Phase& phase,
                            const Position& position, Real scale) {
  typedef typename Line::Result Result;
  if (!position.exists) return;
  if constexpr (!kRouted && sizeof(Result) == sizeof(Complex))
    if (phase.result.is_routed) return store_to_result<Line, true>(worker, v, arrays, phase, position, scale);
  const Addresses<Result, kRouted> at((Result*)arrays.result, phase.result, position, arrays.routes);
  store_line(worker, v, arrays.constants, [&](unsigned k, Complex z) { write_once(at(k), z * scale); });
}

template <class Line>
DEVICE void one_axis(const Arrays& arrays, const Launch& launch) {
  const Worker<Line> worker;
  const Position position = position_of(worker, launch.phases[0], blockIdx.x);
  Complex v[Line::kValues];
  load_from_source(worker, v, arrays, launch.phases[0], position);
  transform_line<Line, false>(worker, v, arrays.constants);
  store_to_result(worker, v, arrays, launch.phases[0], position, launch.scale);
}

// Takes the results of `Forward` to the inputs of `Backward`, with mode k multiplied by factor(k).
template <class Forward, class Backward, class Factor>
DEVICE void multiply(const Worker<Forward>& there, const Worker<Backward>& back, Complex* v, const Complex* constants,
                     Factor factor) {
  if constexpr (Forward::kStore == kPlain && Backward::kLoad == kPlain) {
    // The radices are reversed, so each thread holds the very modes that it needs next.
    Stage<Forward, Forward::kStages - 1>::outputs(there, [&](int r, unsigned k) {
      Complex product = {0, 0};
      put_mode<Forward>([&](unsigned kept, Complex z) { product = z * factor(kept); }, k, v[r]);
      v[r] = oriented<Backward>(product);
    });
  } else {
    // Behind the FFT's results, if those are still to be read.
    Complex* const spectrum = tile + (Forward::kStore == kPlain ? 0 : Forward::kLines * Forward::kSlots);
    __syncthreads();
    store_line(there, v, constants, [&](unsigned k, Complex z) { spectrum[there.slot(k)] = z * factor(k); });
    __syncthreads();
    load_line(back, v, constants, [&](unsigned k) { return spectrum[back.slot(k)]; });
  }
}

// Forward, the product and backward. The spectrum never reaches global memory.
template <class Forward, class Backward>
DEVICE void convolution(const Arrays& arrays, const Launch& launch) {
  const Worker<Forward> there;
  const Worker<Backward> back;
  const Position position = position_of(there, launch.phases[0], blockIdx.x);
  const Index start = position.dot(launch.factor.stride), step = launch.factor.step;
  const Real* const reals = reinterpret_cast<const Real*>(arrays.factor) + start;
  const Complex* const factors = reinterpret_cast<const Complex*>(arrays.factor) + start;
  Complex v[Forward::kValues];
  load_from_source(there, v, arrays, launch.phases[0], position);
  transform_line<Forward, false>(there, v, arrays.constants);
  if (launch.factor_is_real)
    multiply(there, back, v, arrays.constants, [&](unsigned k) { return reals[k * step]; });
  else
    multiply(there, back, v, arrays.constants, [&](unsigned k) { return factors[k * step]; });
  transform_line<Backward, true>(back, v, arrays.constants);
  store_to_result(back, v, arrays, launch.phases[0], position, launch.scale);
}

// The wait is for blocks that are running, so its end means a fault of the machine. A crash is better than wrong data.
DEVICE void await_count(const unsigned* counter, unsigned count) {
  for (unsigned polls = 0; !has_reached(counter, count); ++polls) {
    if (polls < 1u << 27) continue;
#if defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
    __trap();
#else
    __builtin_trap();
#endif
  }
}

// Both axes of each plane in one launch, through a ring of planes that stays in the cache. That saves a pass over
// memory. Blocks draw tickets, and wait only for lower ones. The second axis runs `lag` planes behind the first.
template <class First, class Second>
DEVICE void two_axes(const Arrays& arrays, const Launch& launch) {
  const Phase &one = launch.phases[0], &two = launch.phases[1];
  const unsigned planes = launch.planes, slots = launch.slots, lag = launch.lag;
  const unsigned early = unsigned(one.nest.pitch) / First::kLines, late = unsigned(two.nest.pitch) / Second::kLines;
  // The counters run on from launch to launch, so that nothing has to reset them.
  unsigned *const written = reinterpret_cast<unsigned*>(launch.tickets + 1), *const read = written + planes;
  unsigned* const notice = reinterpret_cast<unsigned*>(tile);  // AMD has no shared memory to spare for it

  if (threadIdx.x == 0) {
    const unsigned long long drawn = atomicAdd(launch.tickets, 1ull);
    const unsigned launches = drawn / gridDim.x + 1, ticket = *notice = drawn % gridDim.x;
    const unsigned round = ticket / (early + late);
    if (ticket % (early + late) >= early) {
      if (round >= lag) await_count(written + round - lag, launches * early);
    } else if (round >= slots && round < planes) {
      await_count(read + round - slots, launches * late);
    }
  }
  __syncthreads();
  const unsigned round = *notice / (early + late), number = *notice % (early + late);
  const bool is_first = number < early;
  const unsigned plane = is_first ? round : round - lag;
  Complex* const room = launch.ring + plane % slots * launch.slot_elements;
  if (plane < planes && is_first) {
    const Worker<First> worker;
    const Position position = position_of(worker, one, plane * early + number);
    Complex v[First::kValues], *const line = room + position.index[0] * one.result.stride[0];
    load_from_source(worker, v, arrays, one, position);
    transform_line<First, true>(worker, v, arrays.constants);
    const int step = First::kAcross ? one.result.step : 1;
    if (position.exists) store_line(worker, v, arrays.constants, [&](unsigned k, Complex z) { line[k * step] = z; });
  } else if (plane < planes) {
    const Worker<Second> worker;
    const Position position = position_of(worker, two, plane * late + number - early);
    Complex v[Second::kValues], *const line = room + position.index[0] * two.source.stride[0];
    const int step = Second::kAcross ? two.source.step : 1;
    load_line(worker, v, arrays.constants, [&](unsigned i) { return read_shared(line + i * step); });
    transform_line<Second, true>(worker, v, arrays.constants);
    store_to_result(worker, v, arrays, two, position, launch.scale);
  }

  // Thread 0 tells the other blocks that this one has written its part of the slot, or has read it. On AMD neither the
  // barrier nor that thread's fence waits for the accesses of other wavefronts, so each waits for its own.
  shmem::detail::await_memory();
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (is_first) shmem::detail::release_fence<shmem::detail::kThisGpu>();
  if (plane < planes) atomicAdd((is_first ? written : read) + plane, 1u);
}

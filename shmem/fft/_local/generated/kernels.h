// The kinds of kernel. The generator's entry point calls one of them.

// A kernel's one argument. launches.py fills it, word by word.
struct Launch {
  char* result;
  const char* source;
  const unsigned* verdict;
  const Complex* constants;
  Routes routes;
  double scale;
  Side source_side, result_side;
  Nest nests[2];  // the second is for a second axis
  Ring ring;
  Index slot_elements;
  Complex* slots;
  Index width;         // of a slot's rows: those of a plane, or the lines in a slice of a split axis
  Index phase, slice;  // what this launch does of those, if it has no ring
};

struct Arrays {
  char* result;
  const char* source;
  const Complex* constants;
  Routes routes;  // of the one side that is routed
};

template <class Line>
DEVICE Position position_of(const Worker<Line>& worker, const Nest& nest, unsigned tile_number) {
  return Position(nest, tile_number * Line::kLines + worker.line);
}

// `load_line`, but a real inverse transform reads each mode once, and finds its mirror image in shared memory.
// `kBusy`: others may still read that.
template <bool kBusy, class Line, class Get>
DEVICE void load_directly(const Worker<Line>& worker, Complex* v, const Complex* constants, Get get) {
  if constexpr (Line::kLoad == kHalf && Line::kParts == 1) {
    typedef Stage<Line, 0> First;
    First::inputs(worker, [&](int r, unsigned i) { v[r] = get_mode<Line>(get, i); });
    const Complex nyquist = worker.number == 0 ? get_mode<Line>(get, Line::kWhole) : Complex{0, 0};
    if (kBusy) __syncthreads();
    First::inputs(worker, [&](int r, unsigned i) { tile[worker.slot(i)] = v[r]; });
    if (worker.number == 0) tile[worker.slot(0)] = nyquist;  // the mirror image of mode 0
    __syncthreads();
    First::inputs(worker, [&](int r, unsigned i) {
      const Complex mirrored = tile[worker.slot(r == 0 && i == 0 ? 0 : Line::kWhole - i)];
      v[r] = oriented<Line>(from_half<Line>(constants, v[r], mirrored, i));
    });
  } else {
    load_line(worker, v, constants, get);
  }
}

template <bool kBusy, class Line>
DEVICE void load_from_source(const Worker<Line>& worker, Complex* v, const Arrays& arrays, const Side& side,
                             const Position& position) {
  typedef const typename Line::Source Source;
  typedef Addresses<Source, Line::kStrided, Line::kSources, kSourcePieces> At;
  const At at((Source*)arrays.source, side, position, arrays.routes);
  load_directly<kBusy>(worker, v, arrays.constants, [&](unsigned i) { return read_once(at(i)); });
}

template <class Line, class Output>
DEVICE void store_to_result(const Worker<Line>& worker, const Complex* v, const Arrays& arrays, const Side& side,
                            const Position& position, Real scale, Output output) {
  typedef typename Line::Result Result;
  typedef Addresses<Result, Line::kStrided, Line::kResults, kResultPieces> At;
  if (!position.exists) return;
  const At at((Result*)arrays.result, side, position, arrays.routes);
  const auto write = [&](Result* place, Complex z) { write_once(place, z * scale); };
  constexpr bool kLoadsOutputs = kCombines<Line> && Line::kParts > 1;
  store_located<(kOneQueue && kResultPieces > 0) || kLoadsOutputs>(worker, v, arrays.constants, output, at, write);
}

template <class Line>
DEVICE void one_axis(const Arrays& arrays, const Launch& launch) {
  const Worker<Line> worker;
  const Position position = position_of(worker, launch.nests[0], blockIdx.x);
  Complex v[Line::kValues];
  load_from_source<false>(worker, v, arrays, launch.source_side, position);
  transform_line<Line, Line::kLoad == kHalf>(worker, v, arrays.constants);
  store_to_result(worker, v, arrays, launch.result_side, position, launch.scale, in_tile(worker));
}

// Both axes of each plane in one launch, through a ring of planes that stays in the cache.
template <class First, class Second>
DEVICE void two_axes(const Arrays& arrays, const Launch& launch) {
  const Nest &one = launch.nests[0], &two = launch.nests[1];
  const unsigned width = launch.width;
  const unsigned tiles[] = {unsigned(one.pitch) / First::kLines, unsigned(two.pitch) / Second::kLines};
  const Task task = draw_task(launch.ring, tiles);
  Complex* const room = launch.slots + task.slot * launch.slot_elements;
  if (task.exists && task.phase == 0) {
    const Worker<First> worker;
    const Position position = position_of(worker, one, task.slice * tiles[0] + task.number);
    Complex v[First::kValues], *const line = room + position.index[0] * (First::kAcross ? 1 : width);
    load_from_source<true>(worker, v, arrays, launch.source_side, position);
    transform_line<First, true>(worker, v, arrays.constants);
    const unsigned step = First::kAcross ? width : 1;
    if (position.exists) store_line(worker, v, arrays.constants, [&](unsigned k, Complex z) { line[k * step] = z; });
  } else if (task.exists) {
    const Worker<Second> worker;
    const Position position = position_of(worker, two, task.slice * tiles[1] + task.number);
    Complex v[Second::kValues], *const line = room + position.index[0] * (Second::kAcross ? 1 : width);
    const unsigned step = Second::kAcross ? width : 1;
    load_directly<true>(worker, v, arrays.constants, [&](unsigned i) { return read_shared(line + i * step); });
    transform_line<Second, true>(worker, v, arrays.constants);
    store_to_result(worker, v, arrays, launch.result_side, position, launch.scale, in_tile(worker));
  }
  finish_task<2>(launch.ring, task);
}

// A worker's part of a split line, and that line's place in the arrays and in the slot.
//
// Neighbouring workers take strided lines that lie side by side, or the parts of one contiguous line.
template <class Line>
struct Part {
  Worker<Line> worker;
  unsigned line, step;
  Position position;
  Complex* room;

  DEVICE Part(const Launch& launch, const Task& task, Worker<Line> given)
      : worker(given),
        line(task.number * Line::kLines + given.line),
        step(Line::kStrided ? launch.width : 1),
        position(launch.nests[0], 0) {
    const unsigned width = launch.width, part = Line::kStrided ? line / width : line % Line::kParts;
    line = Line::kStrided ? line % width : line / Line::kParts;
    const bool exists = part < Line::kParts && line < width;
    worker.part = exists ? part : 0, line = exists ? line : 0;
    position = Position(launch.nests[0], task.slice * width + line);
    position.exists &= exists;
    room = launch.slots + task.slot * launch.slot_elements + line * (Line::kStrided ? 1 : Line::kWhole);
  }

  DEVICE Complex& at(unsigned i) const { return room[i * step]; }
};

// A long axis as two short passes, slice by slice. Results that combine several of the FFT's take a third.
template <class First, class Second>
DEVICE void split(const Arrays& arrays, const Launch& launch) {
  constexpr int kPhases = 2 + kCombines<Second>;
  unsigned tiles[kPhases];
#pragma unroll
  for (int p = 0; p < kPhases; ++p)
    tiles[p] = p ? (unsigned(launch.width) * Second::kParts - 1) / Second::kLines + 1
                 : (unsigned(launch.width) * First::kParts - 1) / First::kLines + 1;
  const Task task = launch.ring.tickets ? draw_task(launch.ring, tiles)
                                        : Task{unsigned(launch.phase), unsigned(launch.slice), 0, blockIdx.x, true};
  if (task.exists && task.phase == 0) {
    const Part<First> part(launch, task, Worker<First>());
    Complex v[First::kValues];
    load_from_source<true>(part.worker, v, arrays, launch.source_side, part.position);
    transform_line<First, true>(part.worker, v, arrays.constants);
    const Part<First> end = First::kTurns ? Part<First>(launch, task, part.worker.at_end()) : part;
    if (end.position.exists) each_output(end.worker, v, [&](int, unsigned k, Complex z) { end.at(k) = z; });
  } else if (task.exists) {
    const Part<Second> part(launch, task, Worker<Second>());
    const auto read = [&](unsigned i) { return read_shared(&part.at(i)); };
    Complex v[Second::kValues];
    if (kPhases == 2 || task.phase == 1) {
      load_line(part.worker, v, arrays.constants, read);
      transform_line<Second, true>(part.worker, v, arrays.constants);
      if (kPhases == 3 && part.position.exists)
        each_output(part.worker, v, [&](int, unsigned k, Complex z) { part.at(k) = z; });
    }
    if (kPhases == 2 || task.phase == 2)
      store_to_result(part.worker, v, arrays, launch.result_side, part.position, launch.scale, read);
  }
  if (launch.ring.tickets) finish_task<kPhases>(launch.ring, task);
}

// The two kinds of kernel. The generator's entry point calls one of them.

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
  const Complex* constants;
  const Route* routes;
  double scale;
  Phase phases[2];
  Ring ring;
  Index slot_elements;
  Complex* slots;
};

struct Arrays {
  char* result;
  const char* source;
  const Complex* constants;
  Routes routes;  // of the one side that is routed
};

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

// Both axes of each plane in one launch, through a ring of planes that stays in the cache.
template <class First, class Second>
DEVICE void two_axes(const Arrays& arrays, const Launch& launch) {
  const Phase &one = launch.phases[0], &two = launch.phases[1];
  const unsigned tiles[] = {unsigned(one.nest.pitch) / First::kLines, unsigned(two.nest.pitch) / Second::kLines};
  const Task task = draw_task(launch.ring, tiles);
  Complex* const room = launch.slots + task.slot * launch.slot_elements;
  if (task.exists && task.phase == 0) {
    const Worker<First> worker;
    const Position position = position_of(worker, one, task.slice * tiles[0] + task.number);
    Complex v[First::kValues], *const line = room + position.index[0] * one.result.stride[0];
    load_from_source(worker, v, arrays, one, position);
    transform_line<First, true>(worker, v, arrays.constants);
    const int step = First::kAcross ? one.result.step : 1;
    if (position.exists) store_line(worker, v, arrays.constants, [&](unsigned k, Complex z) { line[k * step] = z; });
  } else if (task.exists) {
    const Worker<Second> worker;
    const Position position = position_of(worker, two, task.slice * tiles[1] + task.number);
    Complex v[Second::kValues], *const line = room + position.index[0] * two.source.stride[0];
    const int step = Second::kAcross ? two.source.step : 1;
    load_line(worker, v, arrays.constants, [&](unsigned i) { return read_shared(line + i * step); });
    transform_line<Second, true>(worker, v, arrays.constants);
    store_to_result(worker, v, arrays, two, position, launch.scale);
  }
  finish_task<2>(launch.ring, task);
}

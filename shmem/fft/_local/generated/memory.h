// Where a thread's line lies in an array, and how it is read and written.

typedef long long Index;

// A piece of a routed array: see `Side`.
struct alignas(16) Route {
  Index offset;  // in bytes, of where index 0 of the first line would lie
  unsigned width;
};

// NVIDIA's cache hints keep data that passes once from evicting the tables and the ring of planes.
#if defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
DEVICE Complex from_vector(Vector v) { return {v.x, v.y}; }
DEVICE Complex read_table(const Complex* p) { return from_vector(__ldg(reinterpret_cast<const Vector*>(p))); }
DEVICE Index read_table(const Index* p) { return __ldg(p); }
DEVICE Route read_table(const Route* p) {
  const longlong2 words = __ldg(reinterpret_cast<const longlong2*>(p));
  return {words.x, unsigned(words.y)};
}
DEVICE Complex read_once(const Complex* p) { return from_vector(__ldcs(reinterpret_cast<const Vector*>(p))); }
DEVICE Complex read_shared(const Complex* p) { return from_vector(__ldcg(reinterpret_cast<const Vector*>(p))); }
DEVICE void write_once(Complex* p, Complex v) { __stcs(reinterpret_cast<Vector*>(p), Vector{v.re, v.im}); }
DEVICE Complex read_once(const WireComplex* p) {
  const float2 v = __ldcs(reinterpret_cast<const float2*>(p));
  return {v.x, v.y};
}
DEVICE void write_once(WireComplex* p, Complex v) {
  __stcs(reinterpret_cast<float2*>(p), float2{float(v.re), float(v.im)});
}
#else
template <class T>
DEVICE T read_table(const T* p) {
  return *p;
}
DEVICE Complex read_once(const Complex* p) { return *p; }
DEVICE Complex read_shared(const Complex* p) { return *p; }
DEVICE void write_once(Complex* p, Complex v) { *p = v; }
DEVICE Complex read_once(const WireComplex* p) {
  const WireComplex v = *p;
  return {v.re, v.im};
}
DEVICE void write_once(WireComplex* p, Complex v) { *p = {float(v.re), float(v.im)}; }
#endif
DEVICE Complex read_once(const Real* p) { return {*p, 0}; }
DEVICE Complex read_shared(const Real* p) { return {*static_cast<const volatile Real*>(p), 0}; }
DEVICE void write_once(Real* p, Complex v) { *p = v.re; }
DEVICE Complex read_once(const WireReal* p) { return {p->re, 0}; }
DEVICE void write_once(WireReal* p, Complex v) { p->re = v.re; }

// Makes AMD's compiler have both in registers here. It would otherwise put off their loads until they are used.
template <class T>
DEVICE void settle(T*& place, Complex& value) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(place), "+v"(value.re), "+v"(value.im) : : "memory");
#endif
}

// An acquire between the blocks of one GPU.
// NVIDIA's `__threadfence` orders more than this needs, and costs a plan 2 to 3%.
#if __CUDA_ARCH__ >= 700 && !defined(__HIP_DEVICE_COMPILE__)
DEVICE bool has_reached(const unsigned* counter, unsigned count) {
  unsigned value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return int(value - count) >= 0;
}
#else
DEVICE bool has_reached(const unsigned* counter, unsigned count) {
  if (int(*static_cast<const volatile unsigned*>(counter) - count) < 0) return false;
#ifdef __AMDGCN__
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");  // `__threadfence` would also write the L2 cache back
  shmem::detail::await_memory();                      // before a barrier lets the other wavefronts read
#else
  __threadfence();
#endif
  return true;
}
#endif

// A kernel may be launched early, and calls this before it touches memory. It waits for the end of its forerunner on
// the stream, and lets its successor onto the GPU to do the same. That hides the time of a launch.
DEVICE void take_turn() {
#if __CUDA_ARCH__ >= 900 && !defined(__HIP_DEVICE_COMPILE__)
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// After a failed verdict, or a wait that gave up, the peers' memory is not ours to touch.
DEVICE bool may_run(const unsigned* verdict) { return !verdict || !(verdict[0] | verdict[1]); }

// The lines of a launch are three nested loops, the innermost first. With `lead` idle lines before it and more
// behind, it has `pitch` lines, so that tiles can begin at cache lines. The structs that Python fills hold only 64-bit
// words.
struct Nest {
  Index pitch, lead, length[3];
};

struct Position {
  unsigned index[3];
  bool exists;  // if not, the indices are those of a line that may be read

  DEVICE Position(const Nest& nest, unsigned line) {
    const unsigned pitch = nest.pitch, inner = nest.length[0], middle = nest.length[1], outer = nest.length[2];
    const unsigned column = line % pitch - unsigned(nest.lead), row = line / pitch, plane = row / middle;
    exists = column < inner && plane < outer;
    index[0] = column < inner ? column : int(column) < 0 ? 0 : inner - 1;
    index[1] = row % middle, index[2] = plane < outer ? plane : 0;
  }

  DEVICE Index dot(const Index (&strides)[3]) const {
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2];
  }
};

// An array, in elements. `step` is its stride along the lines.
//
// A routed one is cut along the lines into pieces, which lie with the peers or in a send buffer. Pieces differ in
// their length along the lines, and so in the strides of all axes further out: `outer` counts in a piece's width.
struct Side {
  Index step, stride[3], outer[3];
};

struct Routes {
  const Route* table;  // one for each piece
  const Index* bases;  // the address of the workspace that holds the first piece, or 0 for a send buffer
  Index base_step;     // from there to that of the next piece
};

// From an index along this thread's line to its address. With no pieces the array is not routed.
//
// The line has `kCount` elements, and the first pieces are longer by one. So an index names its piece with no load, and
// the loads of the piece's place do not wait for each other.
template <class Element, bool kStrided, unsigned kCount, unsigned kPieces>
struct Addresses {
  Element* start;
  Index step;
  unsigned outer;
  Routes routes;

  DEVICE Addresses(Element* array, const Side& side, const Position& position, Routes routes)
      : start(array + position.dot(side.stride)),
        step(kStrided ? side.step : 1),
        outer(position.dot(side.outer)),
        routes(routes) {}

  DEVICE Element* operator()(unsigned i) const {
    if constexpr (kPieces == 0) {
      return start + i * step;
    } else {
      constexpr unsigned kShort = kCount / kPieces, kLong = kCount % kPieces;
      const unsigned piece = i < kLong * (kShort + 1) ? i / (kShort + 1) : (i - kLong) / kShort;
      const Route route = read_table(routes.table + piece);
      const Index base = read_table(routes.bases + piece * unsigned(routes.base_step)) + route.offset;
      return reinterpret_cast<Element*>(reinterpret_cast<Index>(start) + base) + Index(outer) * route.width + i * step;
    }
  }
};

// What HIP and CUDA give a kernel, as plain C++. Blocks run one after another, and so do threads between barriers.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __HIP_DEVICE_COMPILE__
#define __builtin_amdgcn_s_memrealtime() (standin::clock() / 10)
#define clock64() (standin::clock() * 17 / 10)
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __threadfence_system() __threadfence()
#define threadIdx (standin::running->thread)
#define blockIdx (standin::running->block)
#define gridDim (standin::running->grid_size)
#define blockDim (standin::running->block_size)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x, y, z;
};

template <class T, class V>
T atomicAdd(T* word, V value) {
  const T old = *word;
  *word += value;
  return old;
}

template <class T>
T atomicCAS(T* word, T expected, T value) {
  const T old = *word;
  if (old == expected) *word = value;
  return old;
}

namespace standin {

constexpr int kStackBytes = 64 << 10;
constexpr int kGuardBytes = 256;  // behind a block's shared memory

// A stack of its own. Only its first entry goes through ucontext, whose every switch is a system call.
struct Fiber {
  void* resumption[5];
  ucontext_t context;
  bool has_begun = false, finished;
  Fiber* next_spare;
  char stack[kStackBytes];
};

__attribute__((noinline)) static void enter(Fiber& fiber, void (*body)()) {
  if (fiber.has_begun) __builtin_longjmp(fiber.resumption, 1);
  fiber.has_begun = true;
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack, 0, kStackBytes};
  makecontext(&fiber.context, body, 0);
  setcontext(&fiber.context);
}

// `body` is where a fiber begins. It must never return.
__attribute__((noinline)) static void switch_to(Fiber& from, Fiber& to, void (*body)() = nullptr) {
  from.has_begun = true;
  if (!__builtin_setjmp(from.resumption)) enter(to, body);
}

static Fiber* spare_threads;

struct Launch {
  dim3 grid_size, block_size, block, thread;
  void** arguments;
  bool has_barriers;
  char* shared;
  long shared_bytes;
  Fiber host, grid, *fiber, *waiting;

  Fiber& waiting_fiber() { return *(waiting = has_barriers ? fiber : &grid); }
};

static Launch* running;

// A kernel that reads the clock is waiting, so other streams get their turn.
inline long long clock() {
  switch_to(running->waiting_fiber(), running->host);
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

template <class... Rest>
struct Caller {
  template <class Kernel, class... Taken>
  static void call(Kernel kernel, void**, Taken... taken) {
    kernel(taken...);
  }
};

template <class First, class... Rest>
struct Caller<First, Rest...> {
  template <class Kernel, class... Taken>
  static void call(Kernel kernel, void** arguments, Taken... taken) {
    Caller<Rest...>::call(kernel, arguments + 1, taken..., *static_cast<First*>(*arguments));
  }
};

template <class... Parameters>
void call(void (*kernel)(Parameters...)) {
  Caller<Parameters...>::call(kernel, running->arguments);
}

template <class... Parameters>
static const int* sizes(void (*)(Parameters...)) {  // or all kernels with a struct of one name would share `found`
  static const int found[] = {sizeof(Parameters)..., 0};
  return found;
}

static void run_thread();  // defined behind the kernel

inline dim3 place(long n, dim3 size) {
  return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)};
}

static void run_threads() {
  for (;;) {
    run_thread();
    running->fiber->finished = true;
    switch_to(*running->fiber, running->grid);
  }
}

static void run_grid() {
  Launch& l = *running;
  const long threads = l.block_size.x * l.block_size.y * l.block_size.z;
  Fiber* fibers[1024];
  for (long t = 0; l.has_barriers && t < threads; ++t) {
    fibers[t] = spare_threads ? spare_threads : new Fiber;
    if (spare_threads) spare_threads = spare_threads->next_spare;
  }
  for (long b = long(l.grid_size.x) * l.grid_size.y * l.grid_size.z; b--;) {
    l.block = place(b, l.grid_size);
    memset(l.shared, 0xFF, l.shared_bytes + kGuardBytes);
    for (long t = 0; l.has_barriers && t < threads; ++t) fibers[t]->finished = false;
    for (bool again = true; again;) {
      again = false;
      for (long t = threads; t--;) {
        l.thread = place(t, l.block_size);
        if (!l.has_barriers) {
          run_thread();
        } else if (!(l.fiber = fibers[t])->finished) {
          switch_to(l.grid, *l.fiber, run_threads);
          again = true;
        }
      }
    }
    for (long i = 0; i < kGuardBytes; ++i)
      if (l.shared[l.shared_bytes + i] != char(0xFF)) abort();
  }
  delete[] l.shared;
  for (long t = 0; l.has_barriers && t < threads; ++t) fibers[t]->next_spare = spare_threads, spare_threads = fibers[t];
  l.grid.finished = true;
  switch_to(l.grid, l.host);
}

extern "C" Launch* standin_begin(const dim3* sizes, void** arguments, int has_barriers, long shared_bytes) {
  Launch* launch = new Launch;
  launch->grid_size = sizes[0], launch->block_size = sizes[1];
  launch->arguments = arguments, launch->has_barriers = has_barriers;
  launch->shared = new char[shared_bytes + kGuardBytes], launch->shared_bytes = shared_bytes;
  launch->grid.finished = false, launch->waiting = &launch->grid;
  return launch;
}

// True when the launch is over.
extern "C" int standin_resume(Launch* launch) {
  running = launch;
  switch_to(launch->host, *launch->waiting, run_grid);
  if (!launch->grid.finished) return false;
  delete launch;
  return true;
}

}  // namespace standin

inline void __syncthreads() { standin::switch_to(*standin::running->fiber, standin::running->grid); }

// Unlike a GPU's, it needs all threads of the block.
template <class T>
T __shfl_xor(T value, int mask) {
  static T values[1024];
  values[threadIdx.x] = value;
  __syncthreads();
  value = values[threadIdx.x ^ mask];
  __syncthreads();
  return value;
}

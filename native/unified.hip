#include "gpu/unified.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "kernels/device_copy.h"
#include "kernels/device_fold.h"

namespace shmem {
namespace {

constexpr int64_t kMaxBlocks = 4096;
// From this size on a copy engine beats a kernel across the bus. A single copy of any size starts sooner there too.
constexpr int64_t kCopyEngineBytes = 1 << 16;

// A region that carries its shape along.
struct Area {
  char* base;
  int64_t start;
  Shape shape;

  __device__ Region region() const { return {base, &shape, start}; }
};

Area area_of(const Region& region) { return {region.base, region.start, region.shape ? *region.shape : Shape{}}; }

// As many moves as fit the 4 KiB of a kernel's arguments: all 26 of a halo. Each takes words only for the axes it has.
struct Copies {
  static constexpr int kMoves = 32, kWords = 496, kHead = offsetof(Area, shape.extent) / 8;
  static constexpr int kLongest = 1 + 2 * sizeof(Area) / 8;

  uint16_t first_word[kMoves];
  int64_t words[kWords];

  static int64_t* write(int64_t* word, const Area& area) {
    std::memcpy(word, &area, 8 * kHead);
    word = std::copy_n(area.shape.extent, area.shape.ndim, word + kHead);
    return std::copy_n(area.shape.stride, area.shape.ndim, word);
  }

  // For a whole block. Returns the next word.
  __device__ int read(int word, Area& shared) const {
    const int ndim = words[word + kHead - 1], i = threadIdx.x;
    if (i < kHead) reinterpret_cast<int64_t*>(&shared)[i] = words[word + i];
    if (i < kMaxDims) {
      shared.shape.extent[i] = i < ndim ? words[word + kHead + i] : 0;
      shared.shape.stride[i] = i < ndim ? words[word + kHead + ndim + i] : 0;
    }
    return word + kHead + 2 * ndim;
  }
};

struct Fill {
  Area to;
  int64_t bytes;
  uint64_t byte;
};

__global__ __launch_bounds__(kThreads) void copy_kernel(SHMEM_BY_VALUE Copies copies) {
  __shared__ Area to, from;
  const int last = copies.read(copies.read(copies.first_word[blockIdx.y], to), from);
  __syncthreads();
  device_copy({to.region(), from.region(), copies.words[last]}, whole_grid(blockIdx.x));
}

__global__ __launch_bounds__(kThreads) void fill_kernel(SHMEM_BY_VALUE Fill argument) {
  __shared__ Fill mine;
  stage(mine, argument);
  __syncthreads();
  const Region to = mine.to.region();
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, threads = int64_t(gridDim.x) * kThreads;

  // Bytes up to the first 16-byte boundary, whole words, and the bytes that are left.
  const int64_t head = to.contiguous() ? smaller(mine.bytes, -to.grain() % 16) : to.grain() % 16 ? mine.bytes : 0;
  const int64_t words = (mine.bytes - head) / 16;
  const unsigned pattern = unsigned(mine.byte) * 0x01010101u;
  for (int64_t i = thread; i < head; i += threads) *to.at(i) = char(mine.byte);
  for (int64_t i = thread; i < words; i += threads)
    *reinterpret_cast<uint4*>(to.at(head + 16 * i)) = make_uint4(pattern, pattern, pattern, pattern);
  for (int64_t i = head + 16 * words + thread; i < mine.bytes; i += threads) *to.at(i) = char(mine.byte);
}

struct Folding {
  static constexpr int kSources = 16;  // as in shmem._collectives.algorithms

  Reduction reduction;
  char* out;
  int64_t bytes, count;
  const char* sources[kSources];
};

__global__ __launch_bounds__(kThreads) void fold_kernel(SHMEM_BY_VALUE Folding argument) {
  __shared__ Folding mine;
  stage(mine, argument);
  __syncthreads();
  device_fold(mine.reduction, mine.out, mine.count, mine.bytes, int64_t(blockIdx.x) * kThreads + threadIdx.x,
              int64_t(gridDim.x) * kThreads, [&](int j) { return mine.sources[j]; });
}

// One source, and a `Conversion` for the operator.
__global__ __launch_bounds__(kThreads) void convert_kernel(SHMEM_BY_VALUE Folding argument) {
  __shared__ Folding mine;
  stage(mine, argument);
  __syncthreads();
  const char* source = mine.sources[0];
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, threads = int64_t(gridDim.x) * kThreads;
  for (int64_t at = 16 * thread; at < mine.bytes; at += 16 * threads) {
    const int length = smaller(16, mine.bytes - at), first = smaller(16, 2 * length), second = 2 * length - first;
    if (mine.reduction.op == kWiden) {
      const Widened words = widen_eight(read_sixteen(source + at, length));
      write_sixteen(mine.out + 2 * at, words.first, first);
      write_sixteen(mine.out + 2 * at + 16, words.second, second);
    } else {
      const Widened words{read_sixteen(source + 2 * at, first), read_sixteen(source + 2 * at + 16, second)};
      write_sixteen(mine.out + at, narrow_eight(words), length);
    }
  }
}

unsigned blocks_for(int64_t bytes) { return smaller(pieces(bytes, kTileBytes), kMaxBlocks); }

#ifdef SHMEM_HIP
// Fine-grained: on AMD a peer's store to ordinary device memory may stay unseen until the kernel ends.
// Programs compute on these arrays, so they get what caching the GPU allows. Our flags are fenced at system scope.
void* allocate_fine_grained(size_t bytes) {
  void* data = nullptr;
  const hipError_t code = hipExtMallocWithFlags(&data, bytes, hipDeviceMallocFinegrained);
  if (code == hipSuccess && data) return data;
  // A device that has no such memory reports that it has run out.
  size_t free, total;
  const bool has_room = hipMemGetInfo(&free, &total) == hipSuccess && free / 2 > bytes;
  throw DeviceError(code == hipSuccess ? hipErrorOutOfMemory : code, "hipExtMallocWithFlags",
                    has_room ? "; a PCIe card may need HSA_FORCE_FINE_GRAIN_PCIE=1" : "");
}
#endif

}  // namespace

Memory::Memory(int device, Origin origin, int64_t bytes) : device_(device), origin_(origin) {
  OnDevice on(device);
  if (origin == kPinned) {
    CHECK(hipHostMalloc(&data_, bytes, hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent));
  } else if (origin == kManaged) {
    CHECK(hipMallocManaged(&data_, bytes, hipMemAttachGlobal));
#ifdef SHMEM_HIP
  } else if (origin == kExportable) {
    data_ = allocate_fine_grained(bytes);
#endif
  } else {
    CHECK(hipMalloc(&data_, bytes));
  }
}

Memory::Memory(int device, const std::string& handle) : device_(device), origin_(kImported) {
  hipIpcMemHandle_t exported;
  if (handle.size() != sizeof exported) throw std::invalid_argument("not an IPC handle of this runtime");
  std::memcpy(&exported, handle.data(), sizeof exported);
  OnDevice on(device);
  CHECK(hipIpcOpenMemHandle(&data_, exported, hipIpcMemLazyEnablePeerAccess));
}

Memory::Memory(int device, uintptr_t host, int64_t bytes)
    : device_(device), origin_(kRegistered), data_(reinterpret_cast<void*>(host)) {
  OnDevice on(device);
  CHECK(hipHostRegister(data_, bytes, hipHostRegisterPortable | hipHostRegisterMapped));
}

void Memory::release() noexcept {
  if (!data_) return;
  OnDevice on(device_);
  if (origin_ == kImported) {
#ifdef SHMEM_HIP
    REPORT(hipDeviceSynchronize());  // ROCm 5 waits for the default stream only before it unmaps
#endif
    REPORT(hipIpcCloseMemHandle(data_));
  } else if (origin_ == kRegistered) {
    REPORT(hipDeviceSynchronize());  // freeing waits for the device; unregistering is not promised to
    REPORT(hipHostUnregister(data_));
  } else if (origin_ == kPinned) {
    REPORT(hipHostFree(data_));
  } else {
    REPORT(hipFree(data_));
  }
  data_ = nullptr;
}

std::string Memory::export_handle() const {
  OnDevice on(device_);
  hipIpcMemHandle_t handle{};
  CHECK(hipIpcGetMemHandle(&handle, data_));
  return std::string(reinterpret_cast<const char*>(&handle), sizeof handle);
}

std::pair<std::string, uintptr_t> locate(int device, uintptr_t address) {
  OnDevice on(device);
  hipPointerAttribute_t attributes{};
  const hipError_t code = hipPointerGetAttributes(&attributes, reinterpret_cast<void*>(address));
  if (code == hipErrorInvalidValue) {  // how ROCm 5 says that it does not know the address
    (void)hipGetLastError();
    return {"host", 0};
  }
  check(code, SHMEM_TEXT(hipPointerGetAttributes));
#if !defined(SHMEM_HIP)
  const auto type = attributes.type;
  const bool managed = type == cudaMemoryTypeManaged;
#elif HIP_VERSION_MAJOR < 6
  const auto type = attributes.memoryType;
  const bool managed = attributes.isManaged;
#else
  const auto type = attributes.type;
  const bool managed = attributes.isManaged;
#endif
  if (managed) return {"managed", address};
  if (type == hipMemoryTypeDevice) return {"device", address};
  if (type != hipMemoryTypeHost) return {"host", 0};
  void* mapped;  // on AMD, registered memory may lie at another address for the device
  CHECK(hipHostGetDevicePointer(&mapped, reinterpret_cast<void*>(address), 0));
  return {"pinned", reinterpret_cast<uintptr_t>(mapped)};
}

void advise_coarse_grain([[maybe_unused]] int device, [[maybe_unused]] uintptr_t address,
                         [[maybe_unused]] int64_t bytes) {
#ifdef SHMEM_HIP
  OnDevice on(device);
  CHECK(hipMemAdvise(reinterpret_cast<void*>(address), bytes, hipMemAdviseSetCoarseGrain, device));
#endif
}

void fill(int device, Region to, int byte, int64_t bytes, uintptr_t stream) {
  if (bytes == 0) return;
  OnDevice on(device);
  launch(fill_kernel, dim3(blocks_for(bytes)), kThreads, stream, Fill{area_of(to), bytes, uint64_t(byte)});
}

void copy(int device, const std::vector<Move>& moves, uintptr_t stream) {
  OnDevice on(device);
  for (auto move = moves.begin(); move != moves.end();) {
    Copies copies{};
    int count = 0;
    int64_t longest = 0, *word = copies.words;
    for (; move != moves.end() && count < Copies::kMoves && std::end(copies.words) - word >= Copies::kLongest; ++move) {
      copies.first_word[count++] = word - copies.words;
      word = Copies::write(Copies::write(word, area_of(move->to)), area_of(move->from));
      *word++ = move->bytes;
      longest = larger(longest, move->bytes);
    }
    if (longest) launch(copy_kernel, dim3(blocks_for(longest), count), kThreads, stream, copies);
  }
}

void transfer(int device, const std::vector<Move>& moves, uintptr_t stream) {
  OnDevice on(device);
  std::vector<Move> rest;
  for (const Move& move : moves) {
    if ((move.bytes < kCopyEngineBytes && moves.size() > 1) || !move.to.contiguous() || !move.from.contiguous())
      rest.push_back(move);
    else if (move.bytes)
      CHECK(hipMemcpyAsync(move.to.flat(), move.from.flat(), move.bytes, hipMemcpyDefault, as_stream(stream)));
  }
  copy(device, rest, stream);
}

void fold(int device, Reduction reduction, char* out, const std::vector<const char*>& sources, int64_t bytes,
          uintptr_t stream) {
  OnDevice on(device);
  Folding folding{reduction, out, bytes, 0, {}};
  const auto kernel = reduction.op == kWiden || reduction.op == kNarrow ? convert_kernel : fold_kernel;
  for (const char* const& source : sources) {
    folding.sources[folding.count++] = source;
    if (folding.count < Folding::kSources && &source != &sources.back()) continue;
    launch(kernel, dim3(smaller(pieces(bytes, 16 * kThreads), kMaxBlocks)), kThreads, stream, folding);
    folding.sources[0] = out;
    folding.count = 1;
  }
}

void load_memory_kernels() {
  preload(copy_kernel);
  preload(fill_kernel);
  preload(fold_kernel);
  preload(convert_kernel);
}

}  // namespace shmem

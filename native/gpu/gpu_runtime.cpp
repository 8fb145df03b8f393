#include "gpu/gpu_runtime.h"

#include <dlfcn.h>

#include "gpu/unified.h"

#ifndef SHMEM_HIP
#include <cuda.h>
#endif

namespace shmem {
namespace {

int attribute(int device, hipDeviceAttribute_t which) {
  int value;
  CHECK(hipDeviceGetAttribute(&value, which, device));
  return value;
}

// Whether kernels of different processes run side by side on this device.
bool is_shareable([[maybe_unused]] int device) {
#if !defined(SHMEM_HIP) && CUDART_VERSION >= 12030
  int driver;
  CHECK(cudaDriverGetVersion(&driver));
  return driver >= 12030 && attribute(device, cudaDevAttrMpsEnabled);
#else
  return false;
#endif
}

bool finished(hipError_t code, const char* call) {
  if (code == hipErrorNotReady) {
    (void)hipGetLastError();  // HIP keeps this answer as the thread's last error
    return false;
  }
  check(code, call);
  return true;
}

}  // namespace

int device_count() {
  int count;
  CHECK(hipGetDeviceCount(&count));
  return count;
}

int runtime_version() {
  int version;
  CHECK(hipRuntimeGetVersion(&version));
  return version;
}

nb::dict device_properties(int device) {
  OnDevice on(device);
  hipDeviceProp_t properties;
  CHECK(hipGetDeviceProperties(&properties, device));
  char bus[32];
  CHECK(hipDeviceGetPCIBusId(bus, sizeof bus, device));
  int low, high;
  CHECK(hipDeviceGetStreamPriorityRange(&low, &high));

  nb::dict found;
  found["name"] = static_cast<const char*>(properties.name);
  found["bus"] = static_cast<const char*>(bus);
  found["multiprocessors"] = attribute(device, hipDeviceAttributeMultiprocessorCount);
  found["integrated"] = attribute(device, hipDeviceAttributeIntegrated) != 0;
  found["pageable_access"] = attribute(device, hipDeviceAttributePageableMemoryAccess) != 0;
  found["shareable"] = is_shareable(device);
  found["priority_range"] = nb::make_tuple(low, high);
#ifdef SHMEM_HIP
  found["supports_double"] = properties.arch.hasDoubles != 0;
#else
  found["supports_double"] = properties.major >= 2;
#endif
  return found;
}

std::pair<size_t, size_t> memory_info(int device) {
  OnDevice on(device);
  size_t free, total;
  CHECK(hipMemGetInfo(&free, &total));
  return {free, total};
}

void synchronize_device(int device) {
  OnDevice on(device);
  CHECK(hipDeviceSynchronize());
}

bool is_idle(int device, uintptr_t stream) {
  OnDevice on(device);
  return finished(hipStreamQuery(as_stream(stream)), SHMEM_TEXT(hipStreamQuery));
}

bool is_capturing(int device, uintptr_t stream) {
  if (!stream) return false;  // the default stream cannot be captured
  OnDevice on(device);
  hipStreamCaptureStatus status;
  CHECK(hipStreamIsCapturing(as_stream(stream), &status));
  return status != hipStreamCaptureStatusNone;
}

uint64_t capture_number(int device, uintptr_t stream) {
  OnDevice on(device);
  hipStreamCaptureStatus status;
  unsigned long long number = 0;
  CHECK(hipStreamGetCaptureInfo(as_stream(stream), &status, &number));
  return number;
}

GraphLife::GraphLife([[maybe_unused]] int device, [[maybe_unused]] uintptr_t stream) {
#ifndef SHMEM_HIP
  OnDevice on(device);
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamGetCaptureInfo(as_stream(stream), &status, nullptr, &graph));
  if (status != cudaStreamCaptureStatusActive) {  // a capture that has failed makes no graph
    *ended_ = true;
    return;
  }
  const auto end = [](void* flag) { **std::unique_ptr<Flag>(static_cast<Flag*>(flag)) = true; };
  cudaUserObject_t object;
  CHECK(cudaUserObjectCreate(&object, new Flag(ended_), end, 1, cudaUserObjectNoDestructorSync));
  CHECK(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
#endif
}

Stream::Stream(int device, int priority, bool non_blocking) : device_(device) {
  OnDevice on(device);
  CHECK(hipStreamCreateWithPriority(&stream_, non_blocking ? hipStreamNonBlocking : hipStreamDefault, priority));
}

Stream::~Stream() {
  OnDevice on(device_);
  REPORT(hipStreamDestroy(stream_));
}

int Stream::priority() const {
  OnDevice on(device_);
  int priority;
  CHECK(hipStreamGetPriority(stream_, &priority));
  return priority;
}

Event::Event(int device, bool timing, bool blocking) : device_(device) {
  OnDevice on(device);
  // After an event the host, MPI or a peer reads the results. HIP's default promises them to this device only.
  const unsigned flags =
      hipEventReleaseToSystem | (timing ? 0 : hipEventDisableTiming) | (blocking ? hipEventBlockingSync : 0);
  CHECK(hipEventCreateWithFlags(&event_, flags));
}

Event::~Event() {
  OnDevice on(device_);
  REPORT(hipEventDestroy(event_));
}

void Event::record(uintptr_t stream) {
  OnDevice on(device_);
  CHECK(hipEventRecord(event_, as_stream(stream)));
}

void Event::block(uintptr_t stream) const {
  OnDevice on(device_);
  CHECK(hipStreamWaitEvent(as_stream(stream), event_, 0));
}

bool Event::done() const {
  OnDevice on(device_);
  return finished(hipEventQuery(event_), SHMEM_TEXT(hipEventQuery));
}

double Event::seconds_until(const Event& later) const {
  OnDevice on(device_);
  float milliseconds;
  CHECK(hipEventElapsedTime(&milliseconds, event_, later.event_));
  return milliseconds / 1e3;
}

void Gpu::copy(const std::vector<Move>& moves, bool engines, uintptr_t stream) {
  (engines ? transfer : shmem::copy)(device_, moves, stream);
}

void Gpu::fold(Reduction reduction, char* out, const std::vector<const char*>& sources, int64_t bytes,
               uintptr_t stream) {
  shmem::fold(device_, reduction, out, sources, bytes, stream);
}

void Gpu::launch(const Kernel& kernel, std::vector<void*>& arguments, uintptr_t stream) {
  OnDevice on(device_);
  CHECK(hipSetDevice(device_));  // the driver's call does not give a new thread its context
  const auto& [function, grid, block, shared_bytes, early] = kernel;
#ifdef SHMEM_HIP
  CHECK(hipModuleLaunchKernel(reinterpret_cast<hipFunction_t>(function), grid[0], grid[1], grid[2], block[0], block[1],
                              block[2], shared_bytes, as_stream(stream), arguments.data(), nullptr));
#else
  // Not linked, so that the module loads without a driver. Its error codes are the runtime's.
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  static const auto get_attribute =
      reinterpret_cast<decltype(&cuFuncGetAttribute)>(dlsym(driver, "cuFuncGetAttribute"));
  static const auto launch_kernel = reinterpret_cast<decltype(&cuLaunchKernelEx)>(dlsym(driver, "cuLaunchKernelEx"));
  const auto handle = reinterpret_cast<CUfunction>(function);
  int version = 0;
  if (early) CHECK(cudaError_t(get_attribute(&version, CU_FUNC_ATTRIBUTE_PTX_VERSION, handle)));
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{grid[0],  grid[1],      grid[2],           block[0],   block[1],
                              block[2], shared_bytes, as_stream(stream), &attribute, version >= 90};
  CHECK(cudaError_t(launch_kernel(&config, handle, arguments.data(), nullptr)));
#endif
}

void Gpu::hold(uintptr_t stream, const Held& objects) {
  const auto is_same = [](nb::handle a, nb::handle b) { return a.is(b); };
  if (!holds_.empty()) {
    Hold& last = holds_.back();
    if (last.stream == stream && std::equal(objects.begin() + 1, objects.end(), last.objects.begin() + 1, is_same))
      return last.event->record(stream);
  }
  if (spare_.empty()) spare_.push_back(std::make_unique<Event>(device_));
  spare_.back()->record(stream);
  holds_.push_back({std::move(spare_.back()), stream, objects});
  spare_.pop_back();

  while (holds_.size() > 1 && holds_.front().event->done()) {
    // Dropping an array can run any Python code, so the list is brought up to date first.
    Hold finished = std::move(holds_.front());
    holds_.pop_front();
    spare_.push_back(std::move(finished.event));
  }
}

void Gpu::precede(uintptr_t stream) {
  if (holds_.empty()) return;
  if (holds_.back().stream != stream || as_stream(stream) == hipStreamPerThread) holds_.back().event->block(stream);
}

bool Gpu::reap() {
  std::vector<Hold> finished;
  for (auto hold = holds_.begin(); hold != holds_.end();) {
    if (!hold->event->done()) {
      if (hold->stream == holds_.back().stream && hold == holds_.begin()) break;  // the usual case: one stream
      ++hold;
      continue;
    }
    spare_.push_back(std::move(hold->event));
    finished.push_back(std::move(*hold));
    hold = holds_.erase(hold);
  }
  return holds_.empty();
}

}  // namespace shmem

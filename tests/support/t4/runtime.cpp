// A CUDA runtime, driver and NVML that describe one GPU whose memory is the host's.
//
// It is loaded before torch, so its functions are found before NVIDIA's. torch's own device guard, caching
// allocator, streams, events, generator and autograd thread then run on it unchanged.
// A signature that ends in `...` leaves out the arguments that are ignored.
#include <driver_types.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

struct Model {
  const char* name;
  int major, minor, multiprocessors;
  long memory_mib;
};

const Model& model() {
  static const Model t4{"Tesla T4", 7, 5, 40, 15095}, l4{"NVIDIA L4", 8, 9, 58, 22692};
  static const char* wanted = getenv("STANDIN_GPU");
  static const Model& chosen = wanted && !strcmp(wanted, "L4") ? l4 : t4;
  return chosen;
}

long from_environment(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

constexpr int DRIVER_VERSION = 13020;

}  // namespace

// Shared with kernels.cpp and with the tests' helpers.
extern "C" {
long standin_capacity = from_environment("STANDIN_MIB", model().memory_mib) << 20;
long standin_used = 0;
// All work is really done at once. Only events lag: one is not reached until this many more kernels are launched.
long standin_lag = from_environment("STANDIN_LAG", 0);
long standin_launched = 0;
long standin_float32_products = 0, standin_float16_products = 0, standin_bfloat16_products = 0;
// After a device-side assert every call fails, until the process ends.
long standin_asserted = 0;
void (*standin_on_wait)() = nullptr;
}

namespace {

using Blocks = std::map<const char*, size_t>;

struct Event {
  double milliseconds = 0;
  long place_in_queue = 0;
};

std::mutex memory_lock;
// Never destroyed, because torch still frees memory while the process exits.
Blocks& device_blocks = *new Blocks;
Blocks& pinned_blocks = *new Blocks;
thread_local cudaError_t last_error = cudaSuccess;
long waited_up_to = 0;
bool started = false;

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t health() { return standin_asserted ? cudaErrorAssert : cudaSuccess; }

cudaError_t wait_for(long place_in_queue) {
  if (standin_asserted) return cudaErrorAssert;
  if (place_in_queue > waited_up_to) waited_up_to = place_in_queue;
  if (standin_on_wait) standin_on_wait();
  return cudaSuccess;
}

bool holds(const Blocks& blocks, const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto block = blocks.upper_bound(address);
  if (block == blocks.begin()) return false;
  --block;
  return address < block->first + block->second;
}

template <class Value>
cudaError_t give(Value* out, Value value) {
  *out = value;
  return cudaSuccess;
}

cudaError_t new_stream(long* stream) {
  static std::atomic<long> address{16};  // torch reads a stream's type from the low bits
  return give(stream, address += 16);
}

cudaError_t refuse_kernel() {
  fputs("The stand-in GPU has no CPU twin for a CUDA kernel that was launched.\n", stderr);
  return fail(cudaErrorNoKernelImageForDevice);
}

int unsupported_driver_call() { return cudaErrorNotSupported; }

}  // namespace

#define DOES_NOTHING(name) \
  cudaError_t name(...) { return cudaSuccess; }

extern "C" {

// The device

cudaError_t cudaGetDeviceCount(int* count) {
  // Like CUDA, this reads the variable only once.
  static const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  static const bool hidden = visible && visible[0] != '0';
  started = !hidden;
  *count = !hidden;
  return hidden ? fail(cudaErrorNoDevice) : cudaSuccess;
}
cudaError_t cudaGetDevice(int* index) { return give(index, 0); }
cudaError_t cudaSetDevice(int index) { return index ? fail(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, DRIVER_VERSION); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, ...) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return give(value, model().major);
    case cudaDevAttrComputeCapabilityMinor: return give(value, model().minor);
    case cudaDevAttrMultiProcessorCount: return give(value, model().multiprocessors);
    default: return give(value, 0);
  }
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, ...) {
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, model().name);
  properties->major = model().major;
  properties->minor = model().minor;
  properties->multiProcessorCount = model().multiprocessors;
  properties->totalGlobalMem = standin_capacity;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = 64 << 10;
  properties->regsPerMultiprocessor = 64 << 10;
  properties->l2CacheSize = 4 << 20;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = 65535;
    properties->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties_v2(cudaDeviceProp* properties, ...) {
  return cudaGetDeviceProperties(properties);
}

// Errors

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    default: return "not in the stand-in GPU";
  }
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = standin_capacity;
  *free = standin_used < standin_capacity ? standin_capacity - standin_used : 0;
  return health();
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (standin_asserted) return cudaErrorAssert;
  std::lock_guard<std::mutex> locked(memory_lock);
  if (standin_used + bytes > static_cast<size_t>(standin_capacity)) return fail(cudaErrorMemoryAllocation);
  // Pages that are never touched cost the host nothing, so a test can fill the whole device.
  *pointer = mmap(nullptr, bytes ? bytes : 1, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  device_blocks[static_cast<char*>(*pointer)] = bytes;
  standin_used += bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (standin_asserted) return cudaErrorAssert;
  std::lock_guard<std::mutex> locked(memory_lock);
  auto block = device_blocks.find(static_cast<char*>(pointer));
  if (block == device_blocks.end()) return cudaSuccess;
  standin_used -= block->second;
  munmap(pointer, block->second);
  device_blocks.erase(block);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, ...) {
  std::lock_guard<std::mutex> locked(memory_lock);
  if (posix_memalign(pointer, 64, bytes ? bytes : 1)) return fail(cudaErrorMemoryAllocation);
  pinned_blocks[static_cast<char*>(*pointer)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  std::lock_guard<std::mutex> locked(memory_lock);
  pinned_blocks.erase(static_cast<char*>(pointer));
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard<std::mutex> locked(memory_lock);
  memset(attributes, 0, sizeof *attributes);
  attributes->type = cudaMemoryTypeUnregistered;
  if (holds(device_blocks, pointer)) attributes->type = cudaMemoryTypeDevice;
  if (holds(pinned_blocks, pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, ...) {
  memmove(to, from, bytes);
  return health();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, ...) {
  memmove(to, from, bytes);
  return wait_for(standin_launched);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, ...) {
  memset(to, value, bytes);
  return health();
}

DOES_NOTHING(cudaHostRegister)
DOES_NOTHING(cudaHostUnregister)

// Streams, which all share one queue, and never capture a graph

cudaError_t cudaStreamCreate(long* stream) { return new_stream(stream); }
cudaError_t cudaStreamCreateWithFlags(long* stream, ...) { return new_stream(stream); }
cudaError_t cudaStreamCreateWithPriority(long* stream, ...) { return new_stream(stream); }
cudaError_t cudaStreamGetPriority(void*, int* priority) { return give(priority, 0); }
cudaError_t cudaStreamIsCapturing(void*, int* status) { return give(status, 0); }
cudaError_t cudaStreamGetCaptureInfo(void*, int* status, ...) { return give(status, 0); }
cudaError_t cudaStreamGetCaptureInfo_v2(void*, int* status, ...) { return give(status, 0); }
cudaError_t cudaStreamSynchronize(...) { return wait_for(standin_launched); }
cudaError_t cudaDeviceSynchronize() { return wait_for(standin_launched); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -1);
}

DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

// Events

cudaError_t cudaEventCreate(Event** event) { return give(event, new Event); }
cudaError_t cudaEventCreateWithFlags(Event** event, ...) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(Event* event, ...) {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  event->milliseconds = std::chrono::duration<double, std::milli>(now).count();
  event->place_in_queue = ++standin_launched;
  return health();
}
cudaError_t cudaEventRecordWithFlags(Event* event, ...) { return cudaEventRecord(event); }

cudaError_t cudaEventQuery(Event* event) {
  if (standin_asserted) return cudaErrorAssert;
  bool reached = event->place_in_queue <= waited_up_to || event->place_in_queue + standin_lag <= standin_launched;
  return reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(Event* event) {
  return cudaEventQuery(event) == cudaSuccess ? cudaSuccess : wait_for(event->place_in_queue);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (standin_asserted) return cudaErrorAssert;
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) return fail(cudaErrorNotReady);
  return give(milliseconds, static_cast<float>(end->milliseconds - start->milliseconds));
}

// Kernels. One that gets this far was missed by kernels.cpp.

cudaError_t cudaLaunchKernel(...) { return refuse_kernel(); }
cudaError_t __cudaLaunchKernel(...) { return refuse_kernel(); }
cudaError_t cudaLaunchKernelExC(...) { return refuse_kernel(); }
DOES_NOTHING(cudaFuncSetAttribute)

// The driver, libcuda.so.1

int cuInit(unsigned) { return cudaErrorNoDevice; }  // so that cuBLAS and Triton find no device
int cuDriverGetVersion(int* version) { return give(version, DRIVER_VERSION); }
int cuCtxGetCurrent(long* context) { return give(context, 16L); }

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, static_cast<int>(started));
}

cudaError_t cudaGetDriverEntryPoint(const char*, void** function, unsigned long long, int* status) {
  if (status) *status = 0;
  return give(function, reinterpret_cast<void*>(unsupported_driver_call));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long flags,
                                             int* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

// NVML, libnvidia-ml.so.1

int nvmlDeviceGetCount_v2(int* count) { return give(count, 1); }
int nvmlSystemGetCudaDriverVersion(int* version) { return give(version, DRIVER_VERSION); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return give(version, DRIVER_VERSION); }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, ...) { return give(count, 0u); }

int nvmlDeviceGetName(void*, char* name, ...) {
  strcpy(name, model().name);
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = model().major;
  return give(minor, model().minor);
}

DOES_NOTHING(nvmlInit)
DOES_NOTHING(nvmlInit_v2)
DOES_NOTHING(nvmlShutdown)
DOES_NOTHING(nvmlDeviceGetHandleByIndex_v2)
DOES_NOTHING(nvmlDeviceGetHandleByPciBusId_v2)
DOES_NOTHING(nvmlDeviceGetNvLinkRemoteDeviceType)
DOES_NOTHING(nvmlDeviceGetNvLinkRemotePciInfo_v2)
DOES_NOTHING(nvmlDeviceGetGpuFabricInfoV)

}  // extern "C"

// The CUDA runtime and driver: devices, errors and kernel launches.
#include <cuda.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "machine.h"
#include "runtime.h"

using sim::machine;

namespace {

constexpr size_t MEMORY = 48ul << 30;
constexpr int CYCLES_PER_MICROSECOND = 1740;
// An A40. On 8.0 and 7.0 NCCL would use LL128, which the simulated kernels lack.
constexpr int MAJOR = 8, MINOR = 6;

std::atomic<pid_t> started_in;
std::atomic<unsigned> devices_in_use;
thread_local int device;
thread_local cudaError_t last_error;
thread_local cudaStream_t launch_stream;
std::mutex kernels_lock;

auto& kernel_names() {
  static auto names = new std::unordered_map<const void*, const char*>;
  return *names;
}

bool exists(int index) { return index >= 0 && size_t(index) < machine().in_cuda.size(); }

const sim::Gpu& gpu_at(int index) { return machine().gpus[machine().in_cuda[index]]; }

cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  SIM_START();
  std::unique_lock held(kernels_lock);
  const char* name = kernel_names().count(kernel) ? kernel_names()[kernel] : "of no name";
  held.unlock();
  if (strstr(name, "ncclKernel")) {
    sim::enqueue(stream, sim::nccl_kernel(sim::current_gpu(), arguments));
  } else if (strstr(name, "spin_kernel")) {  // torch.cuda._sleep
    sim::enqueue(stream,
                 [cycles = *static_cast<long*>(arguments[0])] { usleep(cycles / CYCLES_PER_MICROSECOND); });
  } else {
    // To do nothing would let a test pass on values that were never computed.
    fprintf(stderr, "the simulated GPU cannot run the kernel %s\n", name);
    return sim::fail(cudaErrorNotSupported);
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t sim::start() {
  static std::once_flag once;
  std::call_once(once, [] {
    choose_cuda_devices();
    started_in = getpid();
  });
  if (started_in != getpid()) return cudaErrorInitializationError;
  return machine().in_cuda.empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t sim::fail(cudaError_t error) { return last_error = error; }

int sim::current_gpu() {
  devices_in_use |= 1u << device;
  return machine().in_cuda[device];
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  SIM_START();
  *count = machine().in_cuda.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  SIM_START();
  *index = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  SIM_START();
  if (!exists(index)) return sim::fail(cudaErrorInvalidDevice);
  device = index;
  devices_in_use |= 1u << index;
  return cudaSuccess;
}

asm(".symver properties_in_cuda_13, cudaGetDeviceProperties@@libcudart.so.13");
cudaError_t properties_in_cuda_13(cudaDeviceProp* properties, int index) {
  SIM_START();
  if (!exists(index)) return sim::fail(cudaErrorInvalidDevice);
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, "Simulated A40");
  p.major = MAJOR, p.minor = MINOR, p.totalGlobalMem = MEMORY;
  p.multiProcessorCount = 84, p.warpSize = 32, p.sharedMemPerBlock = 48 << 10;
  p.maxThreadsPerBlock = 1024, p.maxThreadsPerMultiProcessor = 1536;
  sscanf(gpu_at(index).bus_id.c_str(), "%x:%x:%x", &p.pciDomainID, &p.pciBusID, &p.pciDeviceID);
  const char* digits = gpu_at(index).uuid.c_str() + strlen("GPU-");
  for (char& byte : p.uuid.bytes) {
    digits += *digits == '-';
    sscanf(digits, "%2hhx", &byte);
    digits += 2;
  }
  return cudaSuccess;
}

// CUDA 11's record is shorter, and NCCL reads only the compute capability from it.
asm(".symver properties_in_cuda_11, cudaGetDeviceProperties@libcudart.so.11.0");
cudaError_t properties_in_cuda_11(char* record, int) {
  constexpr int CAPABILITY[] = {MAJOR, MINOR}, OFFSET = 360;
  memcpy(record + OFFSET, CAPABILITY, sizeof CAPABILITY);
  return cudaSuccess;
}

// Every optional feature is absent.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrComputeCapabilityMajor   ? MAJOR
           : which == cudaDevAttrComputeCapabilityMinor ? MINOR
                                                        : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int index) {
  SIM_START();
  if (!exists(index)) return sim::fail(cudaErrorInvalidDevice);
  snprintf(text, size, "%s", gpu_at(index).bus_id.c_str());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetByPCIBusId(int* index, const char* bus_id) {
  SIM_START();
  *index = machine().find(machine().in_cuda, bus_id);
  return *index < 0 ? sim::fail(cudaErrorInvalidDevice) : cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = MEMORY;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDeviceSetLimit(cudaLimit, size_t) { return cudaSuccess; }

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorTooManyPeers:
      return "peer mapping resources exhausted";
    case cudaErrorNotSupported:
      return "operation not supported";
    default:
      return "unrecognized error code";
  }
}

// Kernels are known by name alone.
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  std::lock_guard held(kernels_lock);
  kernel_names()[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return launch_stream = stream, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return *stream = launch_stream, cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return launch(kernel, arguments, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// The little that torch and NCCL ask of the driver itself.
CUresult cuDriverGetVersion(int* version) { return *version = CUDART_VERSION, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(&device), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned*, int* active) {
  return *active = devices_in_use >> index & 1, CUDA_SUCCESS;
}

// Libraries with a runtime linked in would go on to the driver's private tables. This keeps them out.
CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }

// NCCL 2.14.3, as built for CUDA 11.2, only wants it to exist.
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char*, void** function, int, cuuint64_t) {
  return *function = nullptr, CUDA_ERROR_NOT_FOUND;
}

}  // extern "C"

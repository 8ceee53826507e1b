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
// An A40.
constexpr int MAJOR = 8, MINOR = 6, MULTIPROCESSORS = 84;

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

// Every other feature is absent.
int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return MAJOR;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return MINOR;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return MULTIPROCESSORS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return 99 << 10;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return true;
    default:
      return 0;
  }
}

const char* name_of(const void* kernel) {
  std::lock_guard held(kernels_lock);
  return kernel_names().count(kernel) ? kernel_names()[kernel] : "of no name";
}

cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  SIM_START();
  const char* name = name_of(kernel);
  if (strstr(name, "ncclDevKernel")) {
    sim::enqueue(stream, sim::nccl::chained_kernel(sim::current_gpu(), kernel, arguments));
  } else if (strstr(name, "oneRankReduce")) {
    sim::enqueue(stream, sim::nccl::lone_rank_kernel(name, arguments));
  } else if (strstr(name, "spin_kernel")) {  // torch.cuda._sleep
    sim::enqueue(stream,
                 [cycles = *static_cast<long*>(arguments[0])] { usleep(cycles / CYCLES_PER_MICROSECOND); });
  } else {
    sim::lacks(std::string("the kernel ") + name);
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

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  SIM_START();
  if (!exists(index)) return sim::fail(cudaErrorInvalidDevice);
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, "Simulated A40");
  p.major = MAJOR, p.minor = MINOR, p.totalGlobalMem = MEMORY;
  p.multiProcessorCount = MULTIPROCESSORS, p.warpSize = 32, p.sharedMemPerBlock = 48 << 10;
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

// CUDA 12's record is another, and NCCL reads only the compute capability from it.
cudaError_t cudaGetDeviceProperties_v2(char* record, int) {
  constexpr int CAPABILITY[] = {MAJOR, MINOR}, OFFSET = 360;
  memcpy(record + OFFSET, CAPABILITY, sizeof CAPABILITY);
  return cudaSuccess;
}

// The runtime numbers its attributes as the driver does.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = attribute(CUdevice_attribute(which)), cudaSuccess;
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

// `extra` is {CU_LAUNCH_PARAM_BUFFER_POINTER, arguments, CU_LAUNCH_PARAM_BUFFER_SIZE, &size}.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void** extra) {
  if (!extra || !strstr(name_of(kernel), "ncclDevKernel"))
    sim::lacks(std::string("the kernel ") + name_of(kernel));
  std::string arguments(static_cast<char*>(extra[1]), *static_cast<size_t*>(extra[3]));
  sim::enqueue(config->hStream, sim::nccl::batched_kernel(sim::current_gpu(), kernel, arguments));
  return CUDA_SUCCESS;
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* kernel) {
  return *function = static_cast<cudaFunction_t>(const_cast<void*>(kernel)), cudaSuccess;
}

// Only the fields that every CUDA release has.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  memset(attributes, 0, offsetof(cudaFuncAttributes, cacheModeCA));
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// What torch and NCCL ask of the driver itself. It numbers its errors as the runtime does.
CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return *value = attribute(which), CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice index) {
  cudaDeviceProp properties;
  cudaError_t result = cudaGetDeviceProperties(&properties, index);
  return *uuid = properties.uuid, CUresult(result);
}

CUresult cuDeviceGet(CUdevice* found, int index) { return *found = index, CUDA_SUCCESS; }
CUresult cuDeviceGetCliqueCount(size_t* count, CUdevice) { return *count = 0, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* index) { return CUresult(cudaGetDevice(index)); }
CUresult cuDriverGetVersion(int* version) { return *version = CUDART_VERSION, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(&device), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned*, int* active) {
  return *active = devices_in_use >> index & 1, CUDA_SUCCESS;
}

// Other libraries with a runtime linked in would go on to the driver's private tables. This keeps them out.
CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }

}  // extern "C"

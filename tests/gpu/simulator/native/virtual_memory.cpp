// The driver's cuMem calls. An allocation is a memory file, whose descriptor NCCL itself passes to its peers.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "machine.h"
#include "memory.h"
#include "runtime.h"

using sim::Allocation;
using sim::machine;
using sim::PINNED;
using Handle = CUmemGenericAllocationHandle;

struct sim::Allocation {
  // Kept in the file too, after the memory, for whoever imports it.
  struct Label {
    CUmemAllocationProp properties;
    int gpu;  // or PINNED
  } label;
  int file;
  std::atomic<int> users = 1;  // handles and mappings

  void release() {
    if (--users) return;
    close(file);
    delete this;
  }
};

namespace {

constexpr size_t GRANULARITY = 2 << 20;

Allocation& allocation(Handle handle) { return *reinterpret_cast<Allocation*>(handle); }
char* pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

void* reserve(void* address, size_t size, int flags) {
  return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

// Calls `action` with the start of the region that holds `address`, and with that region.
template <class Action>
CUresult with_region(CUdeviceptr address, Action action) {
  std::lock_guard held(sim::regions_lock);
  auto found = sim::find_region(pointer(address));
  return found == sim::regions.end() ? CUDA_ERROR_INVALID_VALUE : action(found->first, found->second);
}

}  // namespace

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *size = GRANULARITY, CUDA_SUCCESS;
}

CUresult cuMemCreate(Handle* handle, size_t size, const CUmemAllocationProp* properties, unsigned long long) {
  if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_SUPPORTED;
  bool on_host = properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
  if (on_host && machine().cumem_fails.count("host-allocation")) return CUDA_ERROR_INVALID_VALUE;
  Allocation::Label label{*properties, on_host ? PINNED : machine().in_cuda.at(properties->location.id)};
  int file = memfd_create("gpu", MFD_CLOEXEC);
  if (pwrite(file, &label, sizeof label, size) < 0) return close(file), CUDA_ERROR_OUT_OF_MEMORY;
  return *handle = Handle(new Allocation{label, file}), CUDA_SUCCESS;
}

CUresult cuMemRelease(Handle handle) { return allocation(handle).release(), CUDA_SUCCESS; }

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties, Handle handle) {
  return *properties = allocation(handle).label.properties, CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* file, Handle handle, CUmemAllocationHandleType type,
                                      unsigned long long) {
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<int*>(file) = fcntl(allocation(handle).file, F_DUPFD_CLOEXEC, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(Handle* handle, void* shared, CUmemAllocationHandleType) {
  int file = reinterpret_cast<intptr_t>(shared);
  Allocation::Label label;
  if (pread(file, &label, sizeof label, lseek(file, 0, SEEK_END) - sizeof label) < 0)
    return CUDA_ERROR_INVALID_VALUE;
  if (machine().cumem_fails.count(label.gpu == PINNED ? "host-sharing" : "sharing"))
    return CUDA_ERROR_INVALID_VALUE;
  if (label.gpu != PINNED && machine().gpus[label.gpu].hidden) return CUDA_ERROR_INVALID_DEVICE;
  return *handle = Handle(new Allocation{label, fcntl(file, F_DUPFD_CLOEXEC, 0)}), CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  void* start = reserve(nullptr, size, 0);
  return *address = CUdeviceptr(start), start == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return munmap(pointer(address), size) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, Handle handle, unsigned long long) {
  Allocation& mapped = allocation(handle);
  sim::Region region{.size = size, .gpu = mapped.label.gpu, .allocation = &mapped};
  if (region.gpu != PINNED && region.gpu != sim::current_gpu()) region.mapped_by = sim::current_gpu();
  int flags = region.mapped_by ? sim::mapping_flags(*region.mapped_by, region.gpu) : MAP_SHARED;
  if (mmap(pointer(address), size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, mapped.file, offset) ==
      MAP_FAILED)
    return CUDA_ERROR_INVALID_VALUE;
  mapped.users++;
  std::lock_guard held(sim::regions_lock);
  sim::regions[pointer(address)] = region;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  std::lock_guard held(sim::regions_lock);
  auto first = sim::regions.find(pointer(address)), end = sim::regions.lower_bound(pointer(address) + size);
  if (first == sim::regions.end() || !first->second.allocation) return CUDA_ERROR_INVALID_VALUE;
  while (first != end) sim::regions.extract(first++).mapped().allocation->release();
  reserve(pointer(address), size, MAP_FIXED);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t, const CUmemAccessDesc*, size_t) {
  return with_region(address, [](const char*, const sim::Region& region) {
    bool fits = !region.mapped_by || sim::have_room(*region.mapped_by, region.gpu);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_TOO_MANY_PEERS;
  });
}

CUresult cuMemRetainAllocationHandle(Handle* handle, void* address) {
  return with_region(CUdeviceptr(address), [&](const char*, const sim::Region& region) {
    if (!region.allocation) return CUDA_ERROR_INVALID_VALUE;
    region.allocation->users++;
    return *handle = Handle(region.allocation), CUDA_SUCCESS;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return with_region(address, [&](const char* start, const sim::Region& region) {
    if (base) *base = CUdeviceptr(start);
    if (size) *size = region.size;
    return CUDA_SUCCESS;
  });
}

}  // extern "C"

// Device memory, pinned memory and the mappings between GPUs, which is where a link's faults lie.
// A process's device memory is one sparse file, so that a peer can map any part of it.
#include "memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "machine.h"
#include "runtime.h"

using sim::machine;
using sim::PINNED;
using sim::Region;
using sim::regions;
using sim::regions_lock;
using sim::Writes;

std::mutex sim::regions_lock;
std::map<const char*, Region>& sim::regions = *new std::map<const char*, Region>;

namespace {

constexpr size_t PAGE = 4096;

struct Handle {
  pid_t pid;
  int file, gpu;
  off_t offset;
  size_t size;
};
static_assert(sizeof(Handle) <= sizeof(cudaIpcMemHandle_t));

off_t allocated;

int device_file() {
  static int file = memfd_create("gpu", MFD_CLOEXEC);
  return file;
}

std::optional<Region> region_at(const void* address) {
  std::lock_guard held(regions_lock);
  auto found = sim::find_region(address);
  return found == regions.end() ? std::nullopt : std::optional(found->second);
}

// The caller holds the lock.
cudaError_t map(void** address, Region region, int flags, int file) {
  *address = mmap(nullptr, region.size, PROT_READ | PROT_WRITE, flags, file, region.offset);
  if (*address == MAP_FAILED) return sim::fail(cudaErrorMemoryAllocation);
  regions[static_cast<char*>(*address)] = region;
  return cudaSuccess;
}

cudaError_t unmap(void* address) {
  if (!address) return cudaSuccess;
  std::lock_guard held(regions_lock);
  auto found = regions.extract(static_cast<char*>(address));
  if (!found) return sim::fail(cudaErrorInvalidValue);
  Region region = found.mapped();
  if (region.gpu != PINNED && !region.mapped_by)
    fallocate(device_file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, region.offset, region.size);
  munmap(address, region.size);
  return cudaSuccess;
}

// Whether `gpu` can take `peer` too. It has the peers of this process, and those of a display server,
// which joins all the GPUs that it drives. The caller holds the lock.
bool has_room(int gpu, int peer) {
  std::set<int> peers{peer};
  auto& gpus = machine().gpus;
  for (size_t other = 0; other < gpus.size(); other++)
    if (gpus[gpu].drives_display && gpus[other].drives_display) peers.insert(other);
  for (auto& [_, region] : regions)
    if (region.mapped_by == gpu) peers.insert(region.gpu);
  peers.erase(gpu);
  return peers.size() <= machine().peer_limit;
}

bool is_pageable(const void* address) { return !region_at(address); }

}  // namespace

std::map<const char*, Region>::iterator sim::find_region(const void* address) {
  auto found = regions.upper_bound(static_cast<const char*>(address));
  if (found == regions.begin()) return regions.end();
  auto& [start, region] = *--found;
  return address < start + region.size ? found : regions.end();
}

bool sim::have_room(int gpu, int peer) { return has_room(gpu, peer) && has_room(peer, gpu); }

int sim::mapping_flags(int gpu, int owner) {
  return machine().writes[gpu][owner] == Writes::vanish ? MAP_PRIVATE : MAP_SHARED;
}

bool sim::corrupts_writes_to(const void* address) {
  auto region = region_at(address);
  return region && region->mapped_by &&
         machine().writes[*region->mapped_by][region->gpu] == Writes::get_corrupted;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  SIM_START();
  std::lock_guard held(regions_lock);
  Region region{(size / PAGE + 1) * PAGE, sim::current_gpu(), allocated};
  size_t free, total;
  cudaMemGetInfo(&free, &total);
  if (size > free || ftruncate(device_file(), allocated += region.size))
    return sim::fail(cudaErrorMemoryAllocation);
  return map(address, region, MAP_SHARED, device_file());
}

cudaError_t cudaFree(void* address) {
  SIM_START();
  if (address) sim::drain_gpu();
  return unmap(address);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  SIM_START();
  std::lock_guard held(regions_lock);
  return map(address, {size + 1, PINNED}, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

cudaError_t cudaMallocHost(void** address, size_t size) { return cudaHostAlloc(address, size, 0); }
cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  std::lock_guard held(regions_lock);
  regions[static_cast<char*>(address)] = {size, PINNED};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  std::lock_guard held(regions_lock);
  regions.erase(static_cast<char*>(address));
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  return *on_device = on_host, cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  auto region = region_at(address);
  bool on_device = region && region->gpu != PINNED;
  attributes->type = on_device ? cudaMemoryTypeDevice
                     : region  ? cudaMemoryTypeHost
                               : cudaMemoryTypeUnregistered;
  attributes->device =
      on_device ? machine().find(machine().in_cuda, machine().gpus[region->gpu].bus_id.c_str()) : 0;
  attributes->devicePointer = region ? const_cast<void*>(address) : nullptr;
  attributes->hostPointer = on_device ? nullptr : const_cast<void*>(address);
  return cudaSuccess;
}

// As in CUDA, pageable memory has been read or written by the time that the call returns.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (cudaStreamQuery(stream) == cudaSuccess) {
    memmove(target, source, size);
  } else if (is_pageable(source)) {
    std::string staged(static_cast<const char*>(source), size);
    sim::enqueue(stream, [=] { memcpy(target, staged.data(), size); });
  } else {
    sim::enqueue(stream, [=] { memmove(target, source, size); });
  }
  return is_pageable(target) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  sim::enqueue(stream, [=] {
    // NCCL clears large buffers of which it uses little, and a hole in a file costs nothing.
    size_t cleared = size / PAGE * PAGE;
    if (value || is_pageable(target) || madvise(target, cleared, MADV_REMOVE)) cleared = 0;
    memset(static_cast<char*>(target) + cleared, value, size - cleared);
  });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, nullptr);
}

// NCCL makes a pool for each communicator, and takes from it only for CUDA graphs.
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) {
  return *pool = reinterpret_cast<cudaMemPool_t>(pool), cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolDestroy(cudaMemPool_t) { return cudaSuccess; }

// A broken link does not show here. That is what makes it a hang and not an error.
cudaError_t cudaDeviceCanAccessPeer(int* can, int one, int other) { return *can = one != other, cudaSuccess; }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  auto region = region_at(address);
  if (!region || region->gpu == PINNED || region->allocation) return sim::fail(cudaErrorInvalidValue);
  Handle own{getpid(), device_file(), region->gpu, region->offset, region->size};
  memcpy(handle, &own, sizeof own);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned) {
  SIM_START();
  Handle peer;
  memcpy(&peer, &handle, sizeof peer);
  int gpu = sim::current_gpu();
  if (machine().gpus[peer.gpu].hidden) return sim::fail(cudaErrorInvalidValue);
  std::lock_guard held(regions_lock);
  if (!sim::have_room(gpu, peer.gpu)) return sim::fail(cudaErrorTooManyPeers);
  int file = open(("/proc/" + std::to_string(peer.pid) + "/fd/" + std::to_string(peer.file)).c_str(), O_RDWR);
  if (file < 0) return sim::fail(cudaErrorInvalidValue);
  cudaError_t result =
      map(address, {peer.size, peer.gpu, peer.offset, gpu}, sim::mapping_flags(gpu, peer.gpu), file);
  close(file);
  return result;
}

cudaError_t cudaIpcCloseMemHandle(void* address) { return unmap(address); }

}  // extern "C"

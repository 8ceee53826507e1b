// The memory that CUDA knows in this process, by address.
#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <optional>

namespace sim {

constexpr int PINNED = -1;

struct Allocation;

struct Region {
  size_t size;
  int gpu;  // or PINNED
  off_t offset = 0;
  std::optional<int> mapped_by = {};  // for a peer's memory: the GPU that has mapped it
  Allocation* allocation = nullptr;   // for memory from cuMemCreate
};

extern std::mutex regions_lock;
extern std::map<const char*, Region>& regions;

// The caller of these holds the lock.
std::map<const char*, Region>::iterator find_region(const void* address);
// Whether two GPUs can still become peers.
bool have_room(int gpu, int peer);

// How `gpu` maps the memory of `owner`. Writes to a private mapping succeed, and never reach the peer.
int mapping_flags(int gpu, int owner);

}  // namespace sim

// The machine that a test has described, read from the directory in $SIMULATED_MACHINE.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

namespace sim {

// A GPU's number counts through the whole machine. NVML and CUDA each number only those that they show.
struct Gpu {
  std::string bus_id, uuid;
  int pci_switch;
  bool hidden;  // from this container
  bool drives_display;
};

// What a link does to P2P writes.
enum class Writes { arrive, vanish, get_corrupted };

// A stopping GPU stops once its next NCCL kernel has sent its part.
enum class State : char { running, stopped, stopping };

struct Machine {
  std::vector<Gpu> gpus;
  std::set<std::pair<int, int>> nvlinks;
  std::vector<std::vector<Writes>> writes;  // by source and target
  size_t peer_limit = -1;
  bool nvml_mismatch = false;
  std::set<std::string> cumem_fails;
  std::vector<std::string> cards;
  std::string gpudirect, directory;
  std::vector<int> in_nvml, in_cuda;  // GPU numbers by index
  volatile State* states;             // by GPU number; the test may change them at any time

  bool has_nvlink(int one, int other) const { return nvlinks.count({one, other}); }
  // The index in `shown` of the GPU at a PCI address, or -1.
  int find(const std::vector<int>& shown, const char* bus_id) const;
};

const Machine& machine();

// Fills `in_cuda` from CUDA_VISIBLE_DEVICES.
void choose_cuda_devices();

// A file that other processes, or the test, change at any time. Null if it is not there.
void* map_shared(const std::string& path, size_t size);

// One figure of a GPU's condition, which the test may change at any time (node.py).
double condition(int gpu, const std::string& name, double healthy = 0);

// Returns once the GPU runs.
void await_gpu(int gpu);

}  // namespace sim

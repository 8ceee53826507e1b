#include "machine.h"

#include <fcntl.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace sim {
namespace {

// As CUDA does, stop at the first entry that names no GPU.
std::vector<int> select(const Machine& machine, const char* selection) {
  if (!selection) return machine.in_nvml;
  std::vector<int> chosen;
  std::istringstream entries(selection);
  for (std::string entry; std::getline(entries, entry, ',');) {
    size_t before = chosen.size();
    for (size_t index = 0; index < machine.in_nvml.size(); index++) {
      int gpu = machine.in_nvml[index];
      if (entry == std::to_string(index) || entry == machine.gpus[gpu].uuid) chosen.push_back(gpu);
    }
    if (chosen.size() == before) break;
  }
  return chosen;
}

Machine* read() {
  const char* directory = getenv("SIMULATED_MACHINE");
  if (!directory) throw std::runtime_error("SIMULATED_MACHINE is not set");
  auto machine = new Machine;
  machine->directory = directory;
  std::ifstream lines(machine->directory + "/hardware");
  for (std::string kind, word; lines >> kind;) {
    int one, other;
    if (kind == "gpu") {
      Gpu gpu;
      lines >> gpu.bus_id >> gpu.uuid >> gpu.pci_switch >> gpu.hidden >> gpu.drives_display;
      if (!gpu.hidden) machine->in_nvml.push_back(machine->gpus.size());
      machine->gpus.push_back(gpu);
      machine->writes.assign(machine->gpus.size(), std::vector(machine->gpus.size(), Writes::arrive));
    } else if (kind == "nvlink") {
      lines >> one >> other;
      machine->nvlinks.insert({{one, other}, {other, one}});
    } else if (kind == "swallows" || kind == "corrupts") {
      lines >> one >> other;
      machine->writes[one][other] = kind == "swallows" ? Writes::vanish : Writes::get_corrupted;
    } else if (kind == "peer-limit") {
      lines >> machine->peer_limit;
    } else if (kind == "nvml-mismatch") {
      machine->nvml_mismatch = true;
    } else if (kind == "cumem-fails") {
      lines >> word;
      machine->cumem_fails.insert(word);
    } else if (kind == "card") {
      lines >> machine->cards.emplace_back();
    } else if (kind == "gpudirect") {
      lines >> machine->gpudirect;
    } else {
      throw std::runtime_error("the machine has an unknown part: " + kind);
    }
  }
  machine->states = static_cast<State*>(map_shared(machine->directory + "/states", machine->gpus.size()));
  return machine;
}

Machine& described() {
  static Machine* machine = read();
  return *machine;
}

}  // namespace

const Machine& machine() { return described(); }

// Not part of reading the machine: a program may ask NVML first, and choose its GPUs afterwards.
void choose_cuda_devices() { described().in_cuda = select(described(), getenv("CUDA_VISIBLE_DEVICES")); }

int Machine::find(const std::vector<int>& shown, const char* bus_id) const {
  // The PCI domain comes with four digits or with eight.
  const char* rest = strchr(bus_id, ':');
  for (size_t index = 0; rest && index < shown.size(); index++)
    if (!strcasecmp(strchr(gpus[shown[index]].bus_id.c_str(), ':'), rest)) return index;
  return -1;
}

void* map_shared(const std::string& path, size_t size) {
  int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return address;
}

double condition(int gpu, const std::string& name, double healthy) {
  std::ifstream lines(machine().directory + "/gpu-" + std::to_string(gpu));
  std::string word;
  for (double value; lines >> word >> value;)
    if (word == name) return value;
  return healthy;
}

void await_gpu(int gpu) {
  while (machine().states[gpu] == State::stopped) usleep(10'000);
}

}  // namespace sim

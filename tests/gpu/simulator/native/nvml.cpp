// NVML, as far as NCCL, torch and rankup ask it. A handle is a GPU's number plus one.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

#include "machine.h"

using sim::machine;

namespace {

enum Result {
  OK = 0,
  INVALID_ARGUMENT = 2,
  NOT_SUPPORTED = 3,
  NOT_FOUND = 6,
  INSUFFICIENT_SIZE = 7,
  GPU_IS_LOST = 15,
  MISMATCH = 18
};
constexpr int ONE_SWITCH = 10, SEVERAL_SWITCHES = 20;  // nvmlGpuTopologyLevel_t
constexpr int P2P_OVER_NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5;
constexpr unsigned LANES_PER_BRIDGE = 4, A40 = 0x223510de;

struct PciInfo {
  char short_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

struct ExtendedPciInfo {
  unsigned version, domain, bus, device, device_id, subsystem_id, base_class, subclass;
  char bus_id[32];
};

struct ProcessInfo {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance, compute_instance;
};

struct FieldValue {
  unsigned field, scope;
  long long timestamp, latency;
  int type, result;
  unsigned long long value;
};
constexpr unsigned PCIE_REPLAYS = 94, RECOVERY_ACTION = 230;
constexpr int UNSIGNED_LONG_LONG = 3, UNCORRECTED = 1;

const sim::Gpu& gpu(long handle) { return machine().gpus[handle - 1]; }

double condition(long handle, const char* name, double healthy = 0) {
  return sim::condition(handle - 1, name, healthy);
}

Result write(char* target, unsigned size, const std::string& text) {
  return snprintf(target, size, "%s", text.c_str()), OK;
}

Result describe(long handle, PciInfo* info) {
  *info = {.device_id = A40};
  write(info->short_bus_id, sizeof info->short_bus_id, gpu(handle).bus_id);
  sscanf(info->short_bus_id, "%x:%x:%x", &info->domain, &info->bus, &info->device);
  snprintf(info->bus_id, sizeof info->bus_id, "%08X:%02X:%02X.0", info->domain, info->bus, info->device);
  return OK;
}

// The handle of the GPU at the far end of one lane of NVLink, or 0.
long far_end(long handle, unsigned lane) {
  unsigned bridge = 0;
  for (auto [one, other] : machine().nvlinks)
    if (one == handle - 1 && bridge++ == lane / LANES_PER_BRIDGE) return other + 1;
  return 0;
}

}  // namespace

extern "C" {

Result nvmlInit() { return machine().nvml_mismatch ? MISMATCH : OK; }
Result nvmlInit_v2() { return nvmlInit(); }
Result nvmlInitWithFlags(unsigned) { return nvmlInit(); }
Result nvmlShutdown() { return OK; }

const char* nvmlErrorString(Result result) {
  switch (result) {
    case OK:
      return "Success";
    case INVALID_ARGUMENT:
      return "Invalid Argument";
    case NOT_SUPPORTED:
      return "Not Supported";
    case NOT_FOUND:
      return "Not Found";
    case INSUFFICIENT_SIZE:
      return "Insufficient Size";
    case GPU_IS_LOST:
      return "GPU is lost";
    case MISMATCH:
      return "Driver/library version mismatch";
  }
  return "Unknown Error";
}

Result nvmlSystemGetDriverVersion(char* text, unsigned size) { return write(text, size, "595.45.04"); }
Result nvmlSystemGetCudaDriverVersion(int* version) { return *version = CUDART_VERSION, OK; }
Result nvmlDeviceGetCount_v2(unsigned* count) { return *count = machine().in_nvml.size(), OK; }

Result nvmlDeviceGetHandleByIndex(unsigned index, long* handle) {
  if (index >= machine().in_nvml.size()) return INVALID_ARGUMENT;
  *handle = machine().in_nvml[index] + 1;
  return condition(*handle, "lost") ? GPU_IS_LOST : OK;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) {
  return nvmlDeviceGetHandleByIndex(index, handle);
}

Result nvmlDeviceGetHandleByPciBusId(const char* bus_id, long* handle) {
  int index = machine().find(machine().in_nvml, bus_id);
  return index < 0 ? NOT_FOUND : nvmlDeviceGetHandleByIndex(index, handle);
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, long* handle) {
  return nvmlDeviceGetHandleByPciBusId(bus_id, handle);
}

Result nvmlDeviceGetIndex(long handle, unsigned* index) {
  return *index = machine().find(machine().in_nvml, gpu(handle).bus_id.c_str()), OK;
}

Result nvmlDeviceGetName(long, char* text, unsigned size) { return write(text, size, "Simulated A40"); }
Result nvmlDeviceGetUUID(long handle, char* text, unsigned size) {
  return write(text, size, gpu(handle).uuid);
}
Result nvmlDeviceGetPciInfo_v3(long handle, PciInfo* info) { return describe(handle, info); }
Result nvmlDeviceGetMigMode(long, unsigned*, unsigned*) { return NOT_SUPPORTED; }

Result nvmlDeviceGetPciInfoExt(long handle, ExtendedPciInfo* extended) {
  PciInfo info;
  describe(handle, &info);
  *extended = {extended->version, info.domain, info.bus, info.device, info.device_id, 0, 3, 2};
  return write(extended->bus_id, sizeof extended->bus_id, info.bus_id);
}

Result nvmlDeviceGetCurrPcieLinkGeneration(long, unsigned* generation) { return *generation = 4, OK; }
Result nvmlDeviceGetPcieLinkMaxSpeed(long, unsigned* generation) { return *generation = 4, OK; }
Result nvmlDeviceGetMaxPcieLinkGeneration(long, unsigned* generation) { return *generation = 4, OK; }
Result nvmlDeviceGetMaxPcieLinkWidth(long, unsigned* lanes) { return *lanes = 16, OK; }
Result nvmlDeviceGetCurrPcieLinkWidth(long handle, unsigned* lanes) {
  return *lanes = condition(handle, "lanes", 16), OK;
}

Result nvmlDeviceGetCurrentClocksThrottleReasons(long handle, unsigned long long* reasons) {
  return *reasons = condition(handle, "clock_events"), OK;
}

Result nvmlDeviceGetTotalEccErrors(long handle, int kind, int, unsigned long long* count) {
  while (condition(handle, "hangs")) usleep(100'000);
  return *count = kind == UNCORRECTED ? condition(handle, "uncorrected") : 1000, OK;
}

Result nvmlDeviceGetRemappedRows(long handle, unsigned* corrected, unsigned* uncorrected, unsigned* pending,
                                 unsigned* failed) {
  *corrected = 1, *uncorrected = condition(handle, "remapped"), *pending = 0;
  return *failed = condition(handle, "remapping_failed"), OK;
}

Result nvmlDeviceGetFieldValues(long handle, int count, FieldValue* values) {
  std::chrono::duration<double> uptime = std::chrono::steady_clock::now().time_since_epoch();
  for (FieldValue* each = values; each < values + count; each++) {
    each->type = UNSIGNED_LONG_LONG, each->result = OK;
    if (each->field == RECOVERY_ACTION)
      each->value = condition(handle, "recovery_action");
    else if (each->field == PCIE_REPLAYS)
      each->value = 1000 + condition(handle, "replays_a_second") * uptime.count();
    else
      each->result = NOT_SUPPORTED;
  }
  return OK;
}

Result nvmlDeviceGetCudaComputeCapability(long, int* major, int* minor) {
  cudaDeviceGetAttribute(major, cudaDevAttrComputeCapabilityMajor, 0);
  cudaDeviceGetAttribute(minor, cudaDevAttrComputeCapabilityMinor, 0);
  return OK;
}

Result nvmlDeviceGetGraphicsRunningProcesses_v3(long handle, unsigned* count, ProcessInfo* processes) {
  unsigned room = *count;
  *count = gpu(handle).drives_display;
  if (room < *count) return INSUFFICIENT_SIZE;
  if (*count) processes[0] = {};
  return OK;
}

Result nvmlDeviceGetTopologyCommonAncestor(long one, long other, int* level) {
  return *level = gpu(one).pci_switch == gpu(other).pci_switch ? ONE_SWITCH : SEVERAL_SWITCHES, OK;
}

Result nvmlDeviceGetP2PStatus(long one, long other, int capability, int* status) {
  bool lacking = capability == P2P_OVER_NVLINK && !machine().has_nvlink(one - 1, other - 1);
  return *status = lacking ? P2P_NOT_SUPPORTED : P2P_OK, OK;
}

Result nvmlDeviceGetNvLinkState(long handle, unsigned lane, int* active) {
  return *active = 1, far_end(handle, lane) ? OK : NOT_SUPPORTED;
}

Result nvmlDeviceGetNvLinkCapability(long handle, unsigned lane, int, int* capable) {
  return nvmlDeviceGetNvLinkState(handle, lane, capable);
}

Result nvmlDeviceGetNvLinkRemotePciInfo(long handle, unsigned lane, PciInfo* info) {
  return far_end(handle, lane) ? describe(far_end(handle, lane), info) : NOT_SUPPORTED;
}

}  // extern "C"

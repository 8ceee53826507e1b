// The calls that current torch makes and NCCL 2.14.3 lacks, in terms of those that it has.
#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <tuple>
#include <vector>

#include "machine.h"

#define TRY(call) \
  if (ncclResult_t result = (call)) return result

namespace {

size_t width(ncclDataType_t type) {
  constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return WIDTHS[type];
}

struct Place {
  int rank, size;

  explicit Place(ncclComm_t communicator) {
    ncclCommUserRank(communicator, &rank);
    ncclCommCount(communicator, &size);
  }
};

template <class Value>
ncclResult_t exchange(ncclComm_t communicator, Value own, std::vector<Value>& all) {
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  all.resize(Place(communicator).size);
  TRY(ncclAllGather(&own, all.data(), sizeof own, ncclChar, communicator, stream));
  cudaStreamSynchronize(stream);
  return ncclSuccess;
}

ncclResult_t unsupported(const char* name) {
  fprintf(stderr, "the simulated machine's NCCL has no %s\n", name);
  return ncclInvalidUsage;
}

}  // namespace

extern "C" {

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
  static auto real = reinterpret_cast<decltype(&ncclCommInitRank)>(dlsym(RTLD_NEXT, "ncclCommInitRank"));
  int before = sim::failed_nvml_lookups();
  TRY(real(communicator, size, id, rank));
  // 2.14.3 warns and goes on where 2.18.3 to 2.21.5 give up. It has still chosen which GPUs to look up.
  return sim::machine().fatal_nvml_lookup && sim::failed_nvml_lookups() > before ? ncclSystemError
                                                                                 : ncclSuccess;
}

// A configuration only tunes, or allows a call to return before it is done.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(communicator, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* communicator, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t*) {
  return ncclCommInitRank(communicator, size, ids[0], rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* communicator, ncclConfig_t*) {
  struct Wish {
    int color, key, rank;
  };
  int rank = Place(parent).rank;
  std::vector<Wish> members;
  TRY(exchange(parent, Wish{color, key, rank}, members));
  std::erase_if(members, [&](Wish each) { return each.color != color; });
  std::ranges::sort(members, {}, [](Wish each) { return std::tuple(each.key, each.rank); });

  ncclUniqueId own{};
  std::vector<ncclUniqueId> ids;
  if (color != NCCL_SPLIT_NOCOLOR && members[0].rank == rank) TRY(ncclGetUniqueId(&own));
  TRY(exchange(parent, own, ids));
  *communicator = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int place = std::ranges::find(members, rank, &Wish::rank) - members.begin();
  return ncclCommInitRank(communicator, members.size(), ids[members[0].rank], place);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
  TRY(ncclGroupStart());
  for (int peer = 0; peer < Place(communicator).size; peer++) {
    size_t offset = peer * count * width(type);
    ncclSend(static_cast<const char*>(input) + offset, count, type, peer, communicator, stream);
    ncclRecv(static_cast<char*>(output) + offset, count, type, peer, communicator, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t communicator, cudaStream_t stream) {
  Place place(communicator);
  TRY(ncclGroupStart());
  ncclSend(input, count, type, root, communicator, stream);
  for (int peer = 0; place.rank == root && peer < place.size; peer++)
    ncclRecv(static_cast<char*>(output) + peer * count * width(type), count, type, peer, communicator,
             stream);
  return ncclGroupEnd();
}

// Registering a buffer only saves a copy.
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  return *handle = buffer, ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclMemAlloc(void** address, size_t size) {
  return cudaMalloc(address, size) ? ncclUnhandledCudaError : ncclSuccess;
}
ncclResult_t ncclMemFree(void* address) { return cudaFree(address) ? ncclUnhandledCudaError : ncclSuccess; }

}  // extern "C"

// Left undefined, these would reach the newer libnccl that torch also loads, with a communicator of the
// older.
#define UNSUPPORTED(name)              \
  ncclResult_t no_##name() asm(#name); \
  ncclResult_t no_##name() { return unsupported(#name); }

UNSUPPORTED(ncclAllGatherConfig)
UNSUPPORTED(ncclAllReduceConfig)
UNSUPPORTED(ncclAlltoAllConfig)
UNSUPPORTED(ncclBroadcastConfig)
UNSUPPORTED(ncclCommGetUniqueId)
UNSUPPORTED(ncclCommGrow)
UNSUPPORTED(ncclCommMemStats)
UNSUPPORTED(ncclCommResume)
UNSUPPORTED(ncclCommRevoke)
UNSUPPORTED(ncclCommShrink)
UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclCommWindowDeregister)
UNSUPPORTED(ncclCommWindowRegister)
UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclGatherConfig)
UNSUPPORTED(ncclGetLsaMultimemDevicePointer)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDevicePointer)
UNSUPPORTED(ncclGroupSimulateEnd)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclReduceConfig)
UNSUPPORTED(ncclReduceScatterConfig)
UNSUPPORTED(ncclSetEncryption)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)
UNSUPPORTED(ncclWinGetUserPtr)

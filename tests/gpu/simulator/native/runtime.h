// What the parts of the simulated CUDA runtime and driver share.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace sim {

using Work = std::function<void()>;

// Ends the process. To do nothing, or to return an error that the caller may ignore, would let a test pass
// on work that was never done.
[[noreturn]] void lacks(const std::string& what);

// Starts CUDA in this process. As on real hardware, a child that was forked after that cannot use it.
cudaError_t start();
// Keeps an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
// The number of this thread's GPU.
int current_gpu();

void enqueue(cudaStream_t stream, Work work);
// Waits for all that has been enqueued on this thread's GPU.
void drain_gpu();

// Whether `address` is a peer's memory, mapped over a link that corrupts writes.
bool corrupts_writes_to(const void* address);

// What libnccl's kernels do with these arguments: from 2.22, before that, and in a communicator of one rank.
namespace nccl {
Work batched_kernel(int gpu, const void* kernel, std::string packed);
Work chained_kernel(int gpu, const void* kernel, void** arguments);
Work lone_rank_kernel(const std::string& name, void** arguments);
}  // namespace nccl

}  // namespace sim

#define SIM_START() \
  if (cudaError_t error = sim::start()) return sim::fail(error)

// What the parts of the simulated CUDA runtime share.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace sim {

// Starts CUDA in this process. As on real hardware, a child that was forked after that cannot use it.
cudaError_t start();
// Keeps an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
// The number of this thread's GPU.
int current_gpu();

void enqueue(cudaStream_t stream, std::function<void()> work);
// Waits for all that has been enqueued on this thread's GPU.
void drain_gpu();

// Whether `address` is a peer's memory, mapped over a link that corrupts writes.
bool corrupts_writes_to(const void* address);

// The work that one of libnccl's kernels does with these arguments.
std::function<void()> nccl_kernel(int gpu, void** arguments);

}  // namespace sim

#define SIM_START() \
  if (cudaError_t error = sim::start()) return sim::fail(error)

// Streams and events. A stream is a thread that does its work in order, while its GPU runs.
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "machine.h"
#include "runtime.h"

using Clock = std::chrono::steady_clock;

// Never freed, since events outlive their streams.
struct CUstream_st {
  const int gpu, priority;

  CUstream_st(int gpu, int priority) : gpu(gpu), priority(priority) {}

  // Returns the work's number.
  long push(std::function<void()> work) {
    std::lock_guard held(lock);
    if (issued == 0) std::thread([this] { serve(); }).detach();
    queue.push_back(std::move(work));
    changed.notify_all();
    return ++issued;
  }

  long last() {
    std::lock_guard held(lock);
    return issued;
  }

  bool reached(long number) {
    std::lock_guard held(lock);
    return done >= number;
  }

  void await(long number) {
    std::unique_lock held(lock);
    changed.wait(held, [&] { return done >= number; });
  }

  bool idle() { return reached(last()) && sim::machine().states[gpu] != sim::State::stopped; }

  void drain() {
    await(last());
    sim::await_gpu(gpu);
  }

 private:
  std::mutex lock;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  long issued = 0, done = 0;

  void serve() {
    for (std::unique_lock held(lock);; done++, changed.notify_all()) {
      changed.wait(held, [this] { return !queue.empty(); });
      auto work = std::move(queue.front());
      queue.pop_front();
      held.unlock();
      sim::await_gpu(gpu);
      work();
      work = nullptr;
      held.lock();
    }
  }
};

// A place in a stream. Recording an event again must not move what already waits for it.
struct Mark {
  CUstream_st* stream = nullptr;
  long number = 0;
  std::shared_ptr<Clock::time_point> time;

  bool reached() const { return !stream || stream->reached(number); }

  void await() const {
    if (stream) stream->await(number);
  }
};

struct CUevent_st {
  Mark get() {
    std::lock_guard held(lock);
    return mark;
  }

  void record(CUstream_st* stream) {
    auto time = std::make_shared<Clock::time_point>(Clock::now());
    long number = stream->idle() ? 0 : stream->push([time] { *time = Clock::now(); });
    std::lock_guard held(lock);
    mark = {stream, number, time};
  }

 private:
  std::mutex lock;
  Mark mark;
};

namespace {

std::mutex streams_lock;
// By GPU. The first of each is its default stream.
auto& streams = *new std::map<int, std::vector<CUstream_st*>>;

// The caller holds the lock.
std::vector<CUstream_st*>& streams_here() {
  auto& here = streams[sim::current_gpu()];
  if (here.empty()) here.push_back(new CUstream_st(sim::current_gpu(), 0));
  return here;
}

CUstream_st* resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  std::lock_guard held(streams_lock);
  return streams_here().front();
}

}  // namespace

void sim::enqueue(cudaStream_t stream, Work work) { resolve(stream)->push(std::move(work)); }

void sim::drain_gpu() {
  std::unique_lock held(streams_lock);
  auto here = streams_here();
  held.unlock();
  for (auto stream : here) stream->drain();
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  SIM_START();
  std::lock_guard held(streams_lock);
  streams_here().push_back(*stream = new CUstream_st(sim::current_gpu(), priority));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return *least = 0, *most = -5, cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return *priority = resolve(stream)->priority, cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return *id = reinterpret_cast<uintptr_t>(resolve(stream)), cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return resolve(stream)->idle() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return resolve(stream)->drain(), cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  SIM_START();
  sim::drain_gpu();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (Mark mark = event->get(); !mark.reached()) sim::enqueue(stream, [mark] { mark.await(); });
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  sim::enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}

// Keeps the stream busy for as long as the arithmetic takes, on a GPU that the test has given a speed.
void simulated_arithmetic(cudaStream_t stream, double operations) {
  if (double gigaflops = sim::condition(sim::current_gpu(), "gigaflops")) {
    auto time = std::chrono::duration<double, std::nano>(operations / gigaflops);
    sim::enqueue(stream, [=] { std::this_thread::sleep_for(time); });
  }
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data, unsigned) {
  sim::enqueue(stream, [=] { function(stream, cudaSuccess, data); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  SIM_START();
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return event->record(resolve(stream)), cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->get().reached() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return event->get().await(), cudaSuccess; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Mark first = start->get(), last = end->get();
  if (!first.time || !last.time) return sim::fail(cudaErrorInvalidValue);
  if (!first.reached() || !last.reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*last.time - *first.time).count();
  return cudaSuccess;
}

// There are no CUDA graphs.
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return sim::fail(cudaErrorNotSupported);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

// As CUDA 12 calls it, with the same first arguments.
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaStreamGetCaptureInfo_v3(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

}  // extern "C"

// What NCCL's kernels do, on CPU threads. libnccl has chosen the channels, the algorithm, the protocol and
// each connection's transport. This only moves and adds the data, in as many steps as its proxy threads
// expect. All sizes are in bytes.
#pragma once

#include <thread>

#include "nccl_arithmetic.h"
#include "nccl_fifo.h"

namespace sim::nccl {

struct Span {
  size_t offset, bytes;
};

// One channel's share of a collective.
struct Share {
  const Function& function;
  Arithmetic arithmetic;
  const char* input;
  char* output;
  int root;
  size_t whole;  // of all channels. For an all-gather or a reduce-scatter, that is one rank's part.
  Span span;
  size_t chunk;
};

// One channel's share of a send or a receive.
struct Transfer {
  bool sends;
  int peer;
  Protocol protocol;
  char* data;
  size_t bytes, chunk;
};

// One of several broadcasts that go round the ring together.
struct Relay {
  int hops;  // from the root to this rank
  const char* input;
  char* output;
  size_t bytes, chunk;
};

Protocol protocol_of(const Function& function);

void run(const Block& block, const Share& share);
void run(const Block& block, const std::vector<Transfer>& transfers);
void run(const Block& block, Protocol protocol, const std::vector<Relay>& relays);

// Starts a thread that ends quietly if the communicator is aborted.
template <class Body>
std::jthread spawn(Body body) {
  return std::jthread([body] {
    try {
      body();
    } catch (Aborted) {
    }
  });
}

}  // namespace sim::nccl

// Where the host code of NCCL 2.14.3 leaves its orders for a kernel. The layout is private to that release
// (src/include/devcomm.h), which is why the simulator pins it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim::nccl {

// A connection's buffer is a ring of this many steps.
constexpr int STEPS = 8;

// Work::function counts through these, the last one fastest.
enum Collective { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE };
enum Operator { SUM, PRODUCT, MAX, MIN, SCALE_THEN_SUM, SUM_THEN_DIVIDE, OPERATORS };
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, TYPES };
enum Algorithm { TREE, RING, ALGORITHMS = 4 };
enum Protocol { LL, LL128, SIMPLE, PROTOCOLS };

struct Connection {
  char* buffer[PROTOCOLS];
  volatile uint64_t* written;   // steps, by the sender
  volatile uint64_t* consumed;  // steps, by the receiver
  char unused[24];
  volatile int* sizes;    // for a proxy thread, if there is one: the bytes in each step
  volatile int* offsets;  // from a proxy thread that shares its buffers: where each step lies
  uint64_t step, also_unused;
};

// Collectives use the first connection of each pair, sends and receives the second.
struct Peer {
  Connection to[2], from[2];
};

struct alignas(16) Channel {
  Peer* peers;
  int previous, next;
  int* ring;  // the ranks, beginning with this one
  alignas(8) int place_in_ring;
  alignas(8) int tree_depth;
  int parent, children[3];
  char unused[96];
  volatile uint32_t* works_read;
};

struct Communicator {
  int rank, size;
  int buffer_bytes[PROTOCOLS];
  char unused[12];
  volatile uint32_t* aborted;
  void* also_unused;
  Channel channels[32];
};

// One channel's share of a collective.
struct Share {
  uint8_t used : 1, scalar_is_pointer : 1;
  const char* input;
  char* output;
  size_t count, tree_chunk;  // elements
  uint32_t root;
  uint8_t index, shares;
  uint64_t scalar;
};

struct Transfer {
  int peer : 30;
  unsigned protocol : 2;
  enum : uint8_t { NONE, SEND, RECEIVE } kind;
  alignas(4) uint32_t address_high, address_low, bytes_high, bytes_low;
  int chunk_bytes;

  char* address() const { return reinterpret_cast<char*>(uint64_t(address_high) << 32 | address_low); }
  size_t bytes() const { return uint64_t(bytes_high) << 32 | bytes_low; }
};

struct Work {
  int32_t next;       // the next work's offset; in the last one, what to write to `works_read`
  uint16_t function;  // 0 for transfers; 1 plus a Type for a lone rank's scaling; then the collectives
  uint8_t last : 1, acknowledged : 1;
  union {
    Share shares[9];
    Transfer transfers[16];
  };
};

static_assert(sizeof(Connection) == 96 && sizeof(Channel) == 160 && offsetof(Communicator, channels) == 48);
static_assert(sizeof(Share) == 56 && sizeof(Transfer) == 28 && sizeof(Work) == 512);

}  // namespace sim::nccl

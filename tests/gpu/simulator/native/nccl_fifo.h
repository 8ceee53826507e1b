// One direction of a connection that libnccl has set up. Its far end is a peer's kernel, over P2P or
// shared memory, or one of libnccl's own proxy threads, which does the networking.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "machine.h"
#include "nccl_layout.h"
#include "runtime.h"

namespace sim::nccl {

using Bytes = std::vector<char>;

struct Aborted {};

// What a block of a kernel runs on.
struct Block {
  int gpu;
  const Communicator& communicator;
  const Channel& channel;

  template <class Condition>
  void await(Condition holds) const {
    for (int nap = 10; await_gpu(gpu), !holds(); nap = std::min(nap + nap / 4, 5000)) {
      if (*communicator.aborted) throw Aborted();
      usleep(nap);
    }
    std::atomic_thread_fence(std::memory_order_acquire);
  }
};

// A chunk travels as `slices` messages, each of which takes `steps` steps. Proxy threads count on both.
struct Framing {
  Protocol protocol;
  int slices = 1, steps = 1;

  size_t step_bytes(const Block& block) const { return block.communicator.buffer_bytes[protocol] / STEPS; }
  size_t slice_bytes(const Block& block) const {
    return step_bytes(block) * steps / (protocol == LL ? 2 : 1);
  }
  size_t chunk_bytes(const Block& block) const { return slice_bytes(block) * slices; }
};

class Fifo {
 public:
  Fifo(const Block& block, Connection& connection, Framing framing)
      : block(block), connection(connection), framing(framing) {
    uint64_t whole = framing.slices * framing.steps;
    connection.step = (connection.step + whole - 1) / whole * whole;
  }

  void send(const char* data, size_t bytes) {
    in_slices(bytes, [&](size_t offset, size_t size) {
      block.await([&] { return *connection.consumed + STEPS >= connection.step + framing.steps; });
      Bytes slice(data + offset, data + offset + size);
      if (corrupts_writes_to(slot()))
        for (size_t last = PACKET - 1; last < size; last += PACKET) slice[last] ^= 1;
      if (connection.sizes)
        connection.sizes[connection.step % STEPS] = framing.protocol == LL ? lines(size) * 16 : size;
      if (framing.protocol == LL) return write_lines(slice);
      memcpy(slot(), slice.data(), size);
      std::atomic_thread_fence(std::memory_order_release);
      *connection.written = connection.step + framing.steps;
    });
  }

  void receive(char* data, size_t bytes) {
    *connection.consumed = connection.step;  // the steps that were skipped are free too
    in_slices(bytes, [&](size_t offset, size_t size) {
      if (framing.protocol == LL) {
        read_lines(data + offset, size);
      } else {
        block.await([&] { return *connection.written >= connection.step + framing.steps; });
        memcpy(data + offset, slot(), size);
      }
      std::atomic_thread_fence(std::memory_order_release);
      *connection.consumed = connection.step + framing.steps;
    });
  }

 private:
  // A corrupting link flips one bit in each full PCIe packet.
  static constexpr size_t PACKET = 256;

  const Block& block;
  Connection& connection;
  const Framing framing;

  template <class Action>
  void in_slices(size_t bytes, Action act) {
    for (size_t offset = 0, slice = 0; slice < size_t(framing.slices); slice++) {
      size_t size = std::min(bytes - offset, framing.slice_bytes(block));
      act(offset, size);
      offset += size;
      connection.step += framing.steps;
    }
  }

  char* slot() const {
    size_t index = connection.step % STEPS;
    bool shared = connection.offsets && framing.protocol == SIMPLE;
    return connection.buffer[framing.protocol] +
           (shared ? connection.offsets[index] : index * framing.step_bytes(block));
  }

  // In the low-latency protocol, every 4 bytes of data are followed by the number of their step,
  // and two such words make a line.
  static size_t lines(size_t bytes) { return (bytes + 7) / 8; }
  uint64_t flag() const { return uint32_t(connection.step + 1); }

  void write_lines(Bytes data) {
    auto words = reinterpret_cast<volatile uint64_t*>(slot());
    data.resize(lines(data.size()) * 8);
    for (size_t word = 0; word < data.size() / 4; word++) {
      uint32_t value;
      memcpy(&value, &data[word * 4], 4);
      words[word] = flag() << 32 | value;
    }
  }

  void read_lines(char* data, size_t bytes) {
    auto words = reinterpret_cast<volatile uint64_t*>(slot());
    for (size_t word = 0; word < lines(bytes) * 2; word++) {
      auto arrived = [&] { return words[word] >> 32 == flag(); };
      if (!arrived()) block.await(arrived);
      uint32_t value = words[word];
      if (word * 4 < bytes) memcpy(data + word * 4, &value, std::min<size_t>(4, bytes - word * 4));
    }
  }
};

}  // namespace sim::nccl

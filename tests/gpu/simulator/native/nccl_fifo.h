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

// A connection's buffer is a ring of this many steps.
constexpr int STEPS = 8;
enum Protocol { LL, LL128, SIMPLE };

struct Aborted {};

// What a block of a kernel runs on.
struct Block {
  const int gpu, number;
  const Record communicator;
  const Record channel = communicator.follow("channels", "ncclDevChannel")[number];
  const int rank = communicator.at<int>("rank"), ranks = communicator.at<int>("nRanks");
  volatile uint32_t& aborted = *communicator.at<uint32_t*>("abortFlag");

  // `direction` is send or recv. Collectives use the first connection, sends and receives the second.
  Record connection(int peer, const char* direction, int index = 0) const {
    Record connections{channel.layout, "ncclDevChannelPeer", channel.at<char**>("peers")[peer]};
    return connections.inner(direction, "ncclConnInfo")[index];
  }

  template <class Condition>
  void await(Condition holds) const {
    for (int nap = 10; await_gpu(gpu), !holds(); nap = std::min(nap + nap / 4, 5000)) {
      if (aborted) throw Aborted();
      usleep(nap);
    }
    std::atomic_thread_fence(std::memory_order_acquire);
  }
};

// A chunk travels as `slices` messages, each of which takes `steps` steps. Proxy threads count on both.
struct Framing {
  Protocol protocol;
  int slices = 1, steps = 1;
};

class Fifo {
 public:
  Fifo(const Block& block, Record connection, Framing framing)
      : block(block),
        framing(framing),
        buffer((&connection.at<char*>("buffs"))[framing.protocol]),
        step_bytes(framing.protocol == SIMPLE
                       ? connection.at<int>("stepSize")
                       : (&block.communicator.at<int>("buffSizes"))[framing.protocol] / STEPS),
        written(*connection.at<uint64_t*>("tail")),
        consumed(*connection.at<uint64_t*>("head")),
        step(connection.at<uint64_t>("step")),
        notes(connection.follow("connFifo", "ncclConnFifo")) {
    uint64_t whole = framing.slices * framing.steps;
    step = (step + whole - 1) / whole * whole;
  }

  void send(const char* data, size_t bytes) {
    in_slices(bytes, [&](size_t offset, size_t size) {
      block.await([&] { return consumed + STEPS >= step + framing.steps; });
      Bytes slice(data + offset, data + offset + size);
      if (corrupts_writes_to(slot()))
        for (size_t last = PACKET - 1; last < size; last += PACKET) slice[last] ^= 1;
      if (framing.protocol == LL128) slice = in_long_lines(slice);
      if (notes.address)
        note().at<volatile ssize_t>("size") = framing.protocol == LL ? lines(size) * 16 : slice.size();
      if (framing.protocol == LL) return write_lines(slice);
      memcpy(slot(), slice.data(), slice.size());
      std::atomic_thread_fence(std::memory_order_release);
      written = step + framing.steps;
    });
  }

  void receive(char* data, size_t bytes) {
    consumed = step;  // the steps that were skipped are free too
    in_slices(bytes, [&](size_t offset, size_t size) {
      if (framing.protocol == LL) {
        read_lines(data + offset, size);
      } else {
        block.await([&] { return written >= step + framing.steps; });
        framing.protocol == LL128 ? read_long_lines(data + offset, size)
                                  : void(memcpy(data + offset, slot(), size));
      }
      std::atomic_thread_fence(std::memory_order_release);
      consumed = step + framing.steps;
    });
  }

 private:
  // A corrupting link flips one bit in each full PCIe packet.
  static constexpr size_t PACKET = 256;
  static constexpr int MODE_OFFSET = 1;
  // Of every 128 bytes, each protocol has so many for data.
  static constexpr size_t LONG_LINE = 128, PAYLOAD[] = {64, 120, 128};

  const Block& block;
  const Framing framing;
  char* const buffer;
  const size_t step_bytes;
  volatile uint64_t &written, &consumed;  // in steps
  uint64_t& step;
  // If a proxy thread is the far end: the size of each step and, where it shares its buffers, the place.
  const Record notes;

  Record note() const { return notes[step % STEPS]; }

  template <class Action>
  void in_slices(size_t bytes, Action act) {
    size_t room = step_bytes * framing.steps / LONG_LINE * PAYLOAD[framing.protocol];
    if (bytes > room * framing.slices) lacks("chunks that are larger than their steps");
    for (size_t offset = 0, slice = 0; slice < size_t(framing.slices); slice++) {
      size_t size = std::min(bytes - offset, room);
      act(offset, size);
      offset += size;
      step += framing.steps;
    }
  }

  char* slot() const {
    bool shared = framing.protocol == SIMPLE && notes.address && note().at<int>("mode") == MODE_OFFSET;
    return buffer + (shared ? note().at<volatile int>("offset") : step % STEPS * step_bytes);
  }

  // In the low-latency protocol, every 4 bytes of data are followed by the number of their step,
  // and two such words make a line.
  static size_t lines(size_t bytes) { return (bytes + 7) / 8; }
  uint64_t flag() const { return uint32_t(step + 1); }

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

  // In LL128, the number of the step follows every 120 bytes. Only proxy threads read it here, as a CPU
  // does not write 128 bytes at once.
  Bytes in_long_lines(const Bytes& data) const {
    Bytes lines;
    for (size_t done = 0; done < data.size(); done += PAYLOAD[LL128]) {
      uint64_t line[LONG_LINE / 8] = {};
      memcpy(line, &data[done], std::min(PAYLOAD[LL128], data.size() - done));
      line[PAYLOAD[LL128] / 8] = step + 1;
      lines.insert(lines.end(), reinterpret_cast<char*>(line), reinterpret_cast<char*>(line) + LONG_LINE);
    }
    return lines;
  }

  void read_long_lines(char* data, size_t bytes) const {
    const char* line = slot();
    for (size_t done = 0; done < bytes; done += PAYLOAD[LL128], line += LONG_LINE)
      memcpy(data + done, line, std::min(PAYLOAD[LL128], bytes - done));
  }
};

}  // namespace sim::nccl

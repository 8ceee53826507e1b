// Reads the arguments of NCCL's kernels, and runs a thread for each channel.
#include <array>
#include <bit>
#include <list>

#include "nccl_algorithms.h"

namespace sim::nccl {
namespace {

std::vector<int> set_bits(uint64_t mask) {
  std::vector<int> bits;
  for (; mask; mask &= mask - 1) bits.push_back(std::countr_zero(mask));
  return bits;
}

// The kernels would then work on the caller's buffers, and not on the connection's.
void refuse_registered(const Record& work, std::initializer_list<const char*> flags) {
  for (const char* flag : flags)
    if (work.has(flag) && work.number(flag)) lacks("kernels for registered buffers");
}

Share share_without_span(const Function& function, const Record& work) {
  refuse_registered(work, {"regUsed", "netRegUsed"});
  Arithmetic arithmetic{function.op, function.type, work.number("redOpArg")};
  if (work.number("redOpArgIsPtr")) arithmetic.load_argument();
  if (function.op == "SumPostDiv" && work.layout.version < 22400)
    arithmetic.argument = arithmetic.argument * 2 + (function.type[0] == 'i');
  return {function, arithmetic, work.at<char*>("sendbuff"), work.at<char*>("recvbuff"), work.at<int>("root")};
}

// From 2.22, a channel has a list of batches, and a batch has works of one function.
namespace batched {

constexpr size_t GRAINS[] = {16, 1920, 512};  // by protocol

// The first and the last channel have sizes of their own, and those between them are alike.
Share share(const Block& block, const Function& function, const Record& work) {
  Share share = share_without_span(function, work);
  size_t width = share.arithmetic.width(), grain = GRAINS[protocol_of(function)];
  int first = work.number("channelLo"), last = work.number("channelHi");
  for (int channel = first; channel <= last; channel++) {
    std::string place = channel == first ? "Lo" : channel == last ? "Hi" : "Mid";
    size_t bytes = work.number(("cbd.count" + place).c_str()) * width;
    if (channel == block.number) {
      share.span = {share.whole, bytes};
      share.chunk = work.number(("cbd.chunkGrains" + place).c_str()) * grain;
    }
    share.whole += bytes;
  }
  return share;
}

// Which part of a send or a receive falls to this channel.
size_t part_of(const Block& block, const Record& work) {
  unsigned channels = work.number("nP2pChannels"),
           part = (block.number - work.number("channelBase")) % channels;
  if (work.layout.version >= 22800) return part;
  unsigned mirrored = 0;
  for (unsigned bit = 1; bit < channels; bit *= 2) mirrored = mirrored * 2 + bool(part & bit);
  return mirrored;
}

// A work holds a send and a receive. Either may be on other channels, or absent.
void add_transfers(const Block& block, const Record& work, std::vector<Transfer>& transfers) {
  refuse_registered(
      work, {"sendRegistered", "recvRegistered", "sendNetReg", "recvNetReg", "sendIpcReg", "recvIpcReg"});
  for (std::string side : {"send", "recv"}) {
    auto number = [&](const char* name) { return work.number((side + name).c_str()); };
    bool sends = side == "send";
    size_t parts = work.number(sends ? "nSendChannels" : "nRecvChannels"), part = part_of(block, work);
    if (part >= parts) continue;
    size_t bytes = number("Bytes"), each = ((bytes + parts - 1) / parts + 4095) / 4096 * 4096;
    size_t start = std::min(part * each, bytes), size = std::min(each, bytes - start);
    char* data = reinterpret_cast<char*>(number("Addr")) + start;
    // A float of 8 bits, 3 of them for the mantissa.
    size_t packed = number("ChunkSize_u32fp8"),
           chunk = packed < 8 ? packed : (packed % 8 + 8) << (packed / 8 - 1);
    if (int peer = number("Rank"); peer != block.rank)
      transfers.push_back({sends, peer, number("ProtoLL") ? LL : SIMPLE, data, size, chunk});
    else if (sends)
      memmove(work.at<char*>("recvAddr") + start, data, size);
  }
}

Relay relay(const Record& work) {
  return {work.at<int>("ringDepth"), work.at<char*>("sendbuff"), work.at<char*>("recvbuff"),
          work.number("bytes"), work.number("chunkSize")};
}

// Copies a batch's works, which follow the arguments or lie in a ring of their own.
void fetch(const Block& block, const Record& arguments, const Record& batch, size_t size,
           std::vector<Bytes>& works) {
  constexpr int IN_ARGUMENTS = 0, IN_RING = 1;
  int storage = arguments.number("workStorageType");
  char* base = storage == IN_ARGUMENTS ? arguments.address : arguments.at<char*>("workBuf");
  uint32_t mask = storage == IN_ARGUMENTS ? -1 : arguments.number("workMask"), offset = 0;
  for (int index : set_bits(batch.number("offsetBitset"))) {
    offset = batch.number("offsetBase") + index * size;
    for (char& byte : works.emplace_back(size)) byte = base[offset++ & mask];
  }
  if (storage == IN_RING && block.communicator.has("workConsumed"))
    block.communicator.at<volatile uint32_t*>("workConsumed")[block.number] = offset;
}

void run_batches(const Block& block, const Record& arguments, int index) {
  const Layout& layout = arguments.layout;
  Record batches{layout, "ncclDevWorkBatch", arguments[1].address};
  std::vector<Bytes> works;
  for (int jump = 1; jump && !block.aborted; index += jump) {
    Record batch = batches[index];
    jump = batch.number("nextJump");
    const char* type = std::array{"ncclDevWorkP2p", "ncclDevWorkColl", "ncclDevWorkCollReg",
                                  "ncclDevWorkBcast"}[batch.number("workType")];
    fetch(block, arguments, batch, layout.size(type), works);
    if (batch.number("nextExtends")) continue;

    const Function& function = layout.functions.at(batch.number("funcId"));
    std::vector<Transfer> transfers;
    std::vector<Relay> relays;
    for (Bytes& bytes : std::exchange(works, {})) {
      Record work{layout, type, bytes.data()};
      if (function.collective == "SendRecv")
        add_transfers(block, work, transfers);
      else if (function.collective == "AllGatherV")
        relays.push_back(relay(work));
      else
        run(block, share(block, function, work));
    }
    run(block, transfers);
    if (!relays.empty()) run(block, protocol_of(function), relays);
  }
}

}  // namespace batched

// Up to 2.21, a channel has a chain of works, and a work has elements of one function.
namespace chained {

void run_shares(const Block& block, const Function& function, const Record& elements) {
  for (int index = 0; index < 9 && elements[index].number("isUsed"); index++) {
    Share share = share_without_span(function, elements[index]);
    auto bytes = [&](const char* name) { return elements[index].number(name) * share.arithmetic.width(); };
    share.whole = bytes("count");
    share.span = {bytes("workOffset"), bytes("workCount")};
    share.chunk = bytes("chunkCount");
    run(block, share);
  }
}

void run_transfers(const Block& block, const Record& elements) {
  constexpr int UNUSED = 0, SEND = 1, NOBODY = (1 << 30) - 1;
  auto data = [](Record each) {
    return reinterpret_cast<char*>(each.number("buffHi32") << 32 | each.number("buffLo32"));
  };
  std::vector<Transfer> transfers;
  for (int index = 0; index < 16; index++) {
    Record each = elements[index];
    int peer = each.number("peer"), kind = each.number("p2pType");
    if (kind == UNUSED || peer == NOBODY) continue;
    refuse_registered(each, {"reg"});
    auto protocol = Protocol(each.number("proto"));
    size_t bytes = each.number("countHi32") << 32 | each.number("countLo32");
    if (peer != block.rank)
      transfers.push_back({kind == SEND, peer, protocol, data(each), bytes,
                           each.number("chunkSize") / (protocol == LL ? 2 : 1)});
    else if (kind == SEND)  // it follows the matching receive
      memmove(data(each[-1]), data(each), bytes);
  }
  run(block, transfers);
}

void run_works(const Block& block, const Record& works, int index) {
  for (bool last = false; !last && !block.aborted;) {
    Bytes copy(works[index].address, works[index + 1].address);
    Record work{works.layout, "ncclWork", copy.data()};
    last = work.number("header.isLast");
    index = work.at<int>("header.workNext");
    if (last && work.number("header.inFifo"))
      *block.channel.at<volatile uint32_t*>("workFifoDone") = work.number("header.doneAcks");
    const Function& function = work.layout.functions.at(work.number("header.funcIndex"));
    if (function.collective == "SendRecv")
      run_transfers(block, work.inner("p2pElems", "ncclWorkElemP2p"));
    else
      run_shares(block, function, work.inner("elems", "ncclWorkElem"));
  }
}

}  // namespace chained

// Calls `body` with each channel's block and its index.
template <class Body>
void run_blocks(int gpu, Record communicator, uint64_t channels, Body body) {
  std::list<std::jthread> blocks;
  for (int channel : set_bits(channels))
    blocks.push_back(spawn([=, index = blocks.size()] { body(Block{gpu, channel, communicator}, index); }));
  blocks.clear();  // waits for them
  if (machine().states[gpu] == State::stopping) {
    machine().states[gpu] = State::stopped;
    await_gpu(gpu);
  }
}

template <class T>
T argument(void** arguments, int index) {
  return *static_cast<T*>(arguments[index]);
}

}  // namespace

Work batched_kernel(int gpu, const void* kernel, std::string packed) {
  return [=, &layout = Layout::of(kernel)]() mutable {
    Record arguments{layout, "ncclDevKernelArgs", packed.data()};
    run_blocks(gpu, arguments.follow("comm", "ncclKernelComm"), arguments.number("channelMask"),
               [&](const Block& block, int index) { batched::run_batches(block, arguments, index); });
  };
}

Work chained_kernel(int gpu, const void* kernel, void** arguments) {
  const Layout& layout = Layout::of(kernel);
  Record communicator{layout, "ncclKernelComm", argument<char*>(arguments, 0)};
  Record works{layout, "ncclWork", argument<char*>(arguments, 2)};
  return [=, channels = argument<uint64_t>(arguments, 1)] {
    run_blocks(gpu, communicator, channels,
               [&](const Block& block, int index) { chained::run_works(block, works, index); });
  };
}

Work lone_rank_kernel(const std::string& name, void** arguments) {
  // The template's argument, as the compiler has mangled it.
  static const std::pair<std::string, const char*> TYPES[] = {
      {"a", "i8"},  {"h", "u8"},  {"i", "i32"}, {"j", "u32"},       {"l", "i64"},
      {"m", "u64"}, {"f", "f32"}, {"d", "f64"}, {"6__half", "f16"}, {"13__nv_bfloat16", "bf16"}};
  auto type = std::ranges::find_if(
      TYPES, [&](auto& each) { return name.find("FuncPreMulSumI" + each.first + "E") != name.npos; });
  if (type == std::end(TYPES)) lacks("the kernel " + name);
  Arithmetic arithmetic{"PreMulSum", type->second, argument<uint64_t>(arguments, 3)};
  return [=, output = argument<char*>(arguments, 0), input = argument<char*>(arguments, 1),
          bytes = argument<size_t>(arguments, 2) * arithmetic.width(),
          indirect = argument<bool>(arguments, 4)]() mutable {
    if (indirect) arithmetic.load_argument();
    memmove(output, input, bytes);
    arithmetic.prepare(output, bytes);
  };
}

}  // namespace sim::nccl

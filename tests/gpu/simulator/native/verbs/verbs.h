// What the parts of the simulated libibverbs share. Each card is a RoCE card with one port.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <string>

namespace sim::verbs {

// A card's condition, in a file that the test changes at any time (cards.py).
struct Link {
  std::atomic<uint32_t> changes;  // between up and down, beginning with up
  std::atomic<uint32_t> silent;
  std::atomic<uint32_t> transfers_to_fail;
  std::atomic<uint32_t> megabytes_a_second;  // or 0, for as fast as the CPU copies

  bool up() const { return changes % 2 == 0; }
  bool carries_traffic() const { return up() && !silent; }
};

Link& link_at(const std::string& path);

struct Context : ibv_context {
  std::string link_path;
  Link& link;
  uint32_t changes_reported;

  static Context& of(ibv_context* context) { return *static_cast<Context*>(context); }

  __be64 guid() const;
  ibv_gid gid(int index) const;
  // Whether the routers between the hosts carry traffic from that GID.
  bool is_routed(int index) const;
};

// A memory region's key says only where the memory is.
constexpr uint32_t HOST_KEY = 1, GPU_KEY = 2;

int post_send(ibv_qp* pair, ibv_send_wr* requests, ibv_send_wr** refused);
int post_recv(ibv_qp* pair, ibv_recv_wr* requests, ibv_recv_wr** refused);
int poll_cq(ibv_cq* queue, int room, ibv_wc* completions);

}  // namespace sim::verbs

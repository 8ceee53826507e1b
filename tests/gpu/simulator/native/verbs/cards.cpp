// libibverbs: cards, their ports and events, and registered memory. The GIDs are in sysfs, as on a real host.
#include <arpa/inet.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "../machine.h"
#include "../runtime.h"
#include "verbs.h"

#undef ibv_query_port
#undef ibv_reg_mr

using sim::machine;
using namespace sim::verbs;

namespace {

constexpr int GIDS = 8;
constexpr int FOUR_LANES = 2, EDR = 32;  // 100 Gb/s
constexpr int LINK_UP = 5, DISABLED = 3;

std::atomic<size_t> pinned;

std::string in_sysfs(const ibv_context& context, const std::string& file) {
  std::string line;
  std::getline(std::ifstream("/sys/class/infiniband/" + std::string(context.device->name) + "/" + file),
               line);
  return line;
}

// As Linux decides it.
bool may_pin(size_t bytes) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct capabilities[2];
  syscall(SYS_capget, &header, capabilities);
  rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return capabilities[0].effective >> CAP_IPC_LOCK & 1 || pinned + bytes <= limit.rlim_cur;
}

}  // namespace

Link& sim::verbs::link_at(const std::string& path) {
  static std::mutex lock;
  static auto& links = *new std::map<std::string, Link*>;
  std::lock_guard held(lock);
  if (!links[path]) links[path] = static_cast<Link*>(map_shared(path, sizeof(Link)));
  return *links[path];
}

ibv_gid Context::gid(int index) const {
  ibv_gid gid{};
  inet_pton(AF_INET6, in_sysfs(*this, "ports/1/gids/" + std::to_string(index)).c_str(), &gid);
  return gid;
}

__be64 Context::guid() const {
  std::string digits = in_sysfs(*this, "node_guid");
  std::erase(digits, ':');
  return htobe64(std::stoul(digits, nullptr, 16));
}

// RoCE v1 is no IP traffic, and the test hosts' network is 198.18.0.0/16.
bool Context::is_routed(int index) const {
  return in_sysfs(*this, "ports/1/gid_attrs/types/" + std::to_string(index)) == "RoCE v2" &&
         in_sysfs(*this, "ports/1/gids/" + std::to_string(index))
             .starts_with("0000:0000:0000:0000:0000:ffff:c612:");
}

extern "C" {

int ibv_fork_init() { return 0; }
bool mlx5dv_is_supported(ibv_device*) { return true; }

ibv_device** ibv_get_device_list(int* count) {
  auto devices = new ibv_device* [machine().cards.size() + 1] {};
  int index = 0;
  for (const std::string& name : machine().cards) {
    auto device = devices[index] =
        new ibv_device{.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
    snprintf(device->name, sizeof device->name, "%s", name.c_str());
    snprintf(device->dev_name, sizeof device->dev_name, "uverbs%d", index++);
  }
  if (count) *count = index;
  return devices;
}

// The devices stay, for the contexts that are open on them.
void ibv_free_device_list(ibv_device** devices) { delete[] devices; }
const char* ibv_get_device_name(ibv_device* device) { return device->name; }

ibv_context* ibv_open_device(ibv_device* device) {
  std::string path = machine().directory + "/" + device->name;
  ibv_context context{device, {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv}};
  return new Context{context, path, link_at(path), link_at(path).changes};
}

int ibv_close_device(ibv_context* context) { return delete &Context::of(context), 0; }

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  __be64 guid = Context::of(context).guid();
  *attributes = {.node_guid = guid, .sys_image_guid = guid, .max_qp = 1 << 17, .phys_port_cnt = 1};
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t, _compat_ibv_port_attr* attributes) {
  bool up = Context::of(context).link.up();
  ibv_port_attr port{.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                     .max_mtu = IBV_MTU_4096,
                     .active_mtu = IBV_MTU_1024,
                     .gid_tbl_len = GIDS,
                     .pkey_tbl_len = 1,
                     .active_width = FOUR_LANES,
                     .active_speed = EDR,
                     .phys_state = uint8_t(up ? LINK_UP : DISABLED),
                     .link_layer = IBV_LINK_LAYER_ETHERNET};
  memcpy(attributes, &port, offsetof(ibv_port_attr, flags));  // where the record of this version ends
  return 0;
}

int ibv_query_gid(ibv_context* context, uint8_t, int index, ibv_gid* gid) {
  if (index < 0 || index >= GIDS) return errno = EINVAL, -1;
  return *gid = Context::of(context).gid(index), 0;
}

int ibv_query_pkey(ibv_context*, uint8_t, int, __be16* key) { return *key = 0xffff, 0; }

int ibv_get_async_event(ibv_context* opened, ibv_async_event* event) {
  Context& context = Context::of(opened);
  while (context.changes_reported == context.link.changes) usleep(100'000);
  bool up = ++context.changes_reported % 2 == 0;
  *event = {.element = {.port_num = 1}, .event_type = up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR};
  return 0;
}

void ibv_ack_async_event(ibv_async_event*) {}

const char* ibv_event_type_str(ibv_event_type type) {
  return type == IBV_EVENT_PORT_ACTIVE ? "port active"
         : type == IBV_EVENT_PORT_ERR  ? "port error"
                                       : "unknown";
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context}; }
int ibv_dealloc_pd(ibv_pd* domain) { return delete domain, 0; }

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address, size_t size, int) {
  cudaPointerAttributes memory;
  cudaPointerGetAttributes(&memory, address);
  uint32_t key = memory.type == cudaMemoryTypeDevice ? GPU_KEY : HOST_KEY;
  if (key == GPU_KEY && machine().gpudirect == "absent") return errno = EFAULT, nullptr;
  if (key == HOST_KEY && !may_pin(size)) return errno = ENOMEM, nullptr;
  if (key == HOST_KEY) pinned += size;
  return new ibv_mr{domain->context, domain, address, size, 0, key, key};
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t size, uint64_t iova, unsigned access) {
  if (iova != reinterpret_cast<uintptr_t>(address)) sim::lacks("memory regions with addresses of their own");
  return ibv_reg_mr(domain, address, size, access);
}

int ibv_dereg_mr(ibv_mr* region) {
  if (region->lkey == HOST_KEY) pinned -= region->length;
  return delete region, 0;
}

}  // extern "C"

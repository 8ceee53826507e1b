#include "nccl_layout.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "runtime.h"

namespace sim::nccl {
namespace {

const char* library_with(const void* address) {
  dl_find_object object;
  _dl_find_object(const_cast<void*>(address), &object);
  return object.dlfo_link_map->l_name;
}

Layout read(const char* libnccl) {
  Layout layout;
  void* get_version = dlsym(dlopen(libnccl, RTLD_LAZY | RTLD_NOLOAD), "ncclGetVersion");
  reinterpret_cast<int (*)(int*)>(get_version)(&layout.version);
  auto file = std::filesystem::path(library_with(reinterpret_cast<void*>(read)))
                  .replace_filename(std::to_string(layout.version) + ".layout");
  std::ifstream lines(file);
  if (!lines) lacks(file);
  for (std::string kind, name; lines >> kind >> name;) {
    if (kind == "field") {
      lines >> layout.fields[name].first_bit >> layout.fields[name].bits;
    } else {
      Function& function = layout.functions[std::stoi(name)];
      lines >> function.collective >> function.op >> function.type >> function.algorithm >> function.protocol;
    }
  }
  return layout;
}

}  // namespace

const Layout& Layout::of(const void* kernel) {
  static std::mutex lock;
  static auto& known = *new std::map<std::string, Layout>;
  const char* libnccl = library_with(kernel);
  std::lock_guard held(lock);
  if (!known.count(libnccl)) known[libnccl] = read(libnccl);
  return known[libnccl];
}

Layout::Field Layout::field(const std::string& name) const {
  auto found = fields.find(name);
  if (found == fields.end()) lacks(name + " of NCCL " + std::to_string(version));
  return found->second;
}

uint64_t Record::number(const char* name) const {
  auto [first, bits] = layout.field(path(name));
  unsigned __int128 window = 0;
  memcpy(&window, address + first / 8, (first % 8 + bits + 7) / 8);
  return uint64_t(window >> first % 8) & ~0ul >> (64 - bits);
}

}  // namespace sim::nccl

// Leads libnccl's calls to CUDA here. It has NVIDIA's runtime linked in, which would go on to the driver's
// private tables. But its symbol table names the runtime's public functions, so each gets a jump, in memory.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cctype>
#include <cstdio>
#include <cstring>
#include <span>

#include "runtime.h"

namespace {

constexpr size_t PAGE = 4096, JUMP = 13, LOAD = 10;  // bytes

link_map* library_with(void* address) {
  dl_find_object object;
  return _dl_find_object(address, &object) ? nullptr : object.dlfo_link_map;
}

// The simulator's own function of that name, or null. torch has loaded NVIDIA's too.
void* ours(const char* name) {
  static void* self = dlopen(library_with(reinterpret_cast<void*>(ours))->l_name, RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(self, name);
}

void report_call(const char* name) { sim::lacks(name); }

// Writes x86-64 code that jumps to our function, or that reports its lack.
void write_jump(char* code, const char* name) {
  char* page = code - reinterpret_cast<size_t>(code) % PAGE;
  size_t size = code + LOAD + JUMP - page;
  if (mprotect(page, size, PROT_READ | PROT_WRITE)) sim::lacks("leave to write to code");
  auto emit = [&](const void* bytes, size_t count) {
    code = static_cast<char*>(mempcpy(code, bytes, count));
  };
  void* target = ours(name);
  if (!target) {
    target = reinterpret_cast<void*>(report_call);
    emit("\x48\xbf", 2), emit(&name, 8);  // movabs name, %rdi
  }
  emit("\x49\xbb", 2), emit(&target, 8);  // movabs target, %r11
  emit("\x41\xff\xe3", 3);                // jmp *%r11
  mprotect(page, size, PROT_READ | PROT_EXEC);
}

// The second tells the names of the kernels.
bool is_redirected(const char* name) {
  bool is_public = !strncmp(name, "cuda", 4) && isupper(name[4]) && !strchr(name, '.');
  return is_public || !strcmp(name, "__cudaRegisterFunction");
}

void redirect(const link_map& library) {
  int file = open(library.l_name, O_RDONLY | O_CLOEXEC);
  size_t size = lseek(file, 0, SEEK_END);
  auto image = static_cast<char*>(mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0));
  close(file);
  auto header = reinterpret_cast<Elf64_Ehdr*>(image);
  std::span sections(reinterpret_cast<Elf64_Shdr*>(image + header->e_shoff), header->e_shnum);
  bool found = false;
  for (Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    std::span symbols(reinterpret_cast<Elf64_Sym*>(image + table.sh_offset),
                      table.sh_size / sizeof(Elf64_Sym));
    for (Elf64_Sym& symbol : symbols) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_size < LOAD + JUMP) continue;
      const char* name = image + sections[table.sh_link].sh_offset + symbol.st_name;
      if (!is_redirected(name)) continue;
      write_jump(reinterpret_cast<char*>(library.l_addr + symbol.st_value), strdup(name));
      found = true;
    }
  }
  munmap(image, size);
  if (!found) sim::lacks(std::string("a symbol table in ") + library.l_name);
}

}  // namespace

void sim::lacks(const std::string& what) {
  fprintf(stderr, "the simulated machine lacks %s\n", what.c_str());
  abort();
}

extern "C" {

// Every library calls this, if it exists, before its own constructors. It is meant for a profiler.
void __gmon_start__() {
  link_map* caller = library_with(__builtin_return_address(0));
  if (caller && strstr(caller->l_name, "/libnccl.so")) redirect(*caller);
}

// A function that the simulator lacks is an error only once it is called.
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult* status) {
  if (!(*function = ours((name + std::string("_v2")).c_str())) && !(*function = ours(name))) {
    *function = mmap(nullptr, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    write_jump(static_cast<char*>(*function), strdup(name));
  }
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

}  // extern "C"

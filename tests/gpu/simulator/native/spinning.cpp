// libnccl waits by spinning, since a GPU server has cores to spare. A test machine may have two for ten
// ranks, so each of libnccl's empty polls is followed by a nap.
#include <dlfcn.h>
#include <link.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace {

void nap_if_nccl(void* caller) {
  int saved = errno;
  dl_find_object object;
  if (_dl_find_object(caller, &object) == 0 && strstr(object.dlfo_link_map->l_name, "/libnccl.so"))
    usleep(300);
  errno = saved;
}

}  // namespace

#define REAL(name) static auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

extern "C" {

ssize_t recv(int socket, void* buffer, size_t size, int flags) {
  REAL(recv);
  ssize_t result = real(socket, buffer, size, flags);
  if (result < 0 && errno == EAGAIN) nap_if_nccl(__builtin_return_address(0));
  return result;
}

int accept(int socket, sockaddr* address, socklen_t* size) {
  REAL(accept);
  int result = real(socket, address, size);
  if (result < 0 && errno == EAGAIN) nap_if_nccl(__builtin_return_address(0));
  return result;
}

int poll(pollfd* files, nfds_t count, int timeout) {
  REAL(poll);
  int result = real(files, count, timeout);
  if (result == 0 && timeout == 0) nap_if_nccl(__builtin_return_address(0));
  return result;
}

int sched_yield() noexcept {
  REAL(sched_yield);
  nap_if_nccl(__builtin_return_address(0));
  return real();
}

}  // extern "C"

#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "ringfuse/errors.h"

namespace ringfuse {

// glibc before 2.30 has no `gettid`.
inline int thread_id() {
  static thread_local const int id = int(syscall(SYS_gettid));
  return id;
}

// `name` shows in debuggers and in `top`, and has at most 15 characters.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw Error(std::string("cannot start a thread: ") + error.what() +
                " (`ulimit -u` or a container's pids.max sets the limit)");
  }
}

}  // namespace ringfuse

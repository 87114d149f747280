#pragma once

#include <pthread.h>

#include <thread>
#include <utility>

namespace ringfuse {

// `name` shows in debuggers and in `top`, and has at most 15 characters.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace ringfuse

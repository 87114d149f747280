#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <thread>

#include "core/clock.h"
#include "core/os/file_descriptor.h"

namespace ringfuse {

// One thread for the control links of all of a rank's process sets. It exists while it has
// clients, and sleeps on their sockets. Thread-safe.
class ControlThread {
 public:
  // Called on the thread. It must not block, since all others wait meanwhile.
  class Client {
   public:
    // The socket is readable, or else has room again. Returns false once it has ended.
    virtual bool serve(int socket, bool readable) = 0;
    virtual void beat() = 0;

   protected:
    ~Client() = default;
  };

  static constexpr int kBeatsPerTimeout = 8;

  // Zero means no heartbeats.
  explicit ControlThread(Duration heartbeat_timeout = {}) : heartbeat_timeout_(heartbeat_timeout) {}

  [[nodiscard]] Duration heartbeat_timeout() const { return heartbeat_timeout_; }

  void add(Client& client, std::span<const int> sockets);
  // It is not being called once this returns.
  void remove(Client& client);
  // Whether the client of `socket` is also called when that has room.
  void await_room(int socket, bool awaited);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void start();
  void run();
  void serve(Lock& lock, int socket, bool readable);
  void beat(Lock& lock);
  template <class Call>
  void call(Lock& lock, Client& client, Call call);

  const Duration heartbeat_timeout_;
  std::mutex starting_;  // Or ending the thread.
  std::mutex mutex_;
  std::condition_variable returned_;
  std::set<Client*> clients_;
  std::map<int, Client*> sockets_;
  Client* called_ = nullptr;
  FileDescriptor epoll_;
  FileDescriptor stop_;
  std::thread thread_;
};

}  // namespace ringfuse

// Ends the connections whose headers go on and on. Debian 12's httplib would hold them all, and
// does not let us count what it reads. So a thread asks the kernel.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "service/access/sockets.h"

namespace healthpill::http {

class HeaderLimit {
 public:
  HeaderLimit(int listener, int port);

  // Serves a connection, which has one request.
  void Run(const std::function<void()>& connection);

  // To be called from within that.
  void NoteHeadersRead(const access::Peer& peer);

 private:
  void Watch(const std::stop_token& stop, int port);

  std::mutex mutex_;
  std::condition_variable_any has_opened_;
  size_t open_ = 0;
  std::set<access::Peer> past_headers_;
  std::jthread thread_;
};

}  // namespace healthpill::http

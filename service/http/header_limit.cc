#include "service/http/header_limit.h"

#include <sys/socket.h>

#include <optional>

#include "service/model/limits.h"

namespace healthpill::http {
namespace {

constexpr auto kPause = std::chrono::milliseconds(10);

// So much may have arrived and not been read. It may be a body, and it is read after a shutdown.
constexpr int kBufferBytes = 256 << 10;

thread_local std::optional<access::Peer> peer_past_headers;

}  // namespace

HeaderLimit::HeaderLimit(int listener, int port)
    : thread_([this, port](const std::stop_token& stop) { Watch(stop, port); }) {
  const int half = kBufferBytes / 2;  // The kernel doubles it.
  setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &half, sizeof half);
}

void HeaderLimit::Run(const std::function<void()>& connection) {
  std::unique_lock lock(mutex_);
  ++open_;
  has_opened_.notify_one();
  lock.unlock();
  connection();
  lock.lock();
  --open_;
  if (const auto peer = std::exchange(peer_past_headers, std::nullopt)) past_headers_.erase(*peer);
}

void HeaderLimit::NoteHeadersRead(const access::Peer& peer) {
  const std::scoped_lock lock(mutex_);
  past_headers_.insert(peer);
  peer_past_headers = peer;
}

void HeaderLimit::Watch(const std::stop_token& stop, int port) {
  std::unique_lock lock(mutex_);
  const auto is_any_in_headers = [this] { return open_ > past_headers_.size(); };
  while (has_opened_.wait(lock, stop, is_any_in_headers) && !stop.stop_requested()) {
    lock.unlock();
    std::this_thread::sleep_for(kPause);
    lock.lock();
    if (is_any_in_headers())
      access::ShutDownOverfed(port, kMaxHeaderBytes + kBufferBytes, past_headers_);
  }
}

}  // namespace healthpill::http

// The sockets that a library has opened, and gives no way to reach.
#pragma once

#include <chrono>
#include <cstdint>
#include <set>
#include <string>
#include <utility>

namespace healthpill::access {

// Has the kernel probe each later connection to this port when it is idle, so that one from a dead
// host ends within two minutes. A process that is only stopped would miss gRPC's own pings.
void ProbeIdleConnections(int port);

// Shuts down the connections to this port to which nothing has been sent for so long.
void ShutDownUnanswered(int port, std::chrono::milliseconds age);

// A numeric address, and a port.
using Peer = std::pair<std::string, int>;

// Shuts down the connections to this port that have received more bytes, unless they are exempt.
void ShutDownOverfed(int port, uint64_t bytes, const std::set<Peer>& exempt);

}  // namespace healthpill::access

#include "service/server/grpc_ports.h"

#include <fmt/format.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "kernels/status_macros.h"
#include "service/access/sockets.h"
#include "service/ingest/wire/grpc.h"

namespace healthpill::server {
namespace {

// How far a sender may be ahead of us: enough for 4 GB/s with a round trip of 1 ms.
constexpr int kWindowBytes = 4 << 20;
constexpr int kShortestPingMs = 5000;

// A connection with no call is closed after this, and its client makes another when it needs one.
constexpr int kLongestIdleMs = 300'000;
constexpr size_t kMostThreadsForAPort = 8;

void Configure(grpc::ServerBuilder& builder) {
  // By default two servers could share a port, and each get half of the steps.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // gRPC would check that size only after it had inflated a message.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Left to itself, gRPC lets each connection buffer tens of megabytes.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kWindowBytes);
  // Clients ping to find out whether we are still there.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kShortestPingMs);
  // Newer versions turn calls away at random past 1,000 that wait, which would fail a training
  // step.
  builder.AddChannelArgument("grpc.server.max_pending_requests", 2 * kMaxStreams);
  builder.AddChannelArgument("grpc.server.max_pending_requests_hard_limit", 2 * kMaxStreams);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kLongestIdleMs);
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcPorts>> GrpcPorts::Open(const GrpcAddresses& addresses,
                                                           std::unique_ptr<tfdbg::Listener> tfdbg,
                                                           const native::ServiceFactory& native) {
  wire::KeepGrpcRunning();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  std::unique_ptr<GrpcPorts> ports(new GrpcPorts(std::move(tfdbg)));
  const auto start = [&](grpc::ServerBuilder& builder, const std::string& address,
                         const std::shared_ptr<grpc::ServerCredentials>& credentials) {
    Port port{.services = native()};
    Configure(builder);
    builder.AddListeningPort(address, credentials, &port.number);
    for (const auto& service : port.services) builder.RegisterService(service.get());
    port.server = builder.BuildAndStart();
    if (!port.server) return absl::UnavailableError(fmt::format("cannot listen on {}", address));
    access::ProbeIdleConnections(port.number);
    ports->ports_.push_back(std::move(port));
    return absl::OkStatus();
  };

  // Half the cores are left to the store and the trainers. An idle thread only adds hand-offs.
  const size_t threads = std::clamp<size_t>(
      std::thread::hardware_concurrency() / 2 / addresses.plain.size(), 1, kMostThreadsForAPort);
  for (const std::string& address : addresses.plain) {
    grpc::ServerBuilder builder;
    ports->tfdbg_->AddPort(builder, threads);
    HP_RETURN_IF_ERROR(start(builder, address, grpc::InsecureServerCredentials()));
    ports->tfdbg_->ServeLastPort();
  }
  if (addresses.tls) {
    grpc::SslServerCredentialsOptions options;
    options.pem_key_cert_pairs.push_back({addresses.tls->key, addresses.tls->certificate});
    grpc::ServerBuilder builder;
    HP_RETURN_IF_ERROR(start(builder, addresses.tls->address, grpc::SslServerCredentials(options)));
  }
  return ports;
}

GrpcPorts::GrpcPorts(std::unique_ptr<tfdbg::Listener> tfdbg) : tfdbg_(std::move(tfdbg)) {}

GrpcPorts::~GrpcPorts() {
  // Long enough for a short step to finish, and for what has arrived to be read.
  const auto deadline = std::chrono::system_clock::now() + std::chrono::milliseconds(500);
  for (const Port& port : ports_) port.server->Shutdown(deadline);
  tfdbg_->Drain();
}

}  // namespace healthpill::server

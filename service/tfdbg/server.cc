// The calls are asynchronous, so that a stream that waits holds no thread, and generic, so that a
// message comes as the slices in which it was read.
#include "service/tfdbg/server.h"

#include <fmt/format.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/alarm.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "kernels/status_macros.h"
#include "service/tfdbg/message_slices.h"
#include "service/tfdbg/sources.h"

namespace healthpill::tfdbg {
namespace {

// How far a sender may be ahead of us: enough for 4 GB/s with a round trip of 1 ms.
constexpr int kWindowBytes = 4 << 20;
constexpr int kShortestPingMs = 5000;
constexpr size_t kMostThreadsForAPort = 8;

// A connection with no call is closed after this, and its client makes another when it needs one.
constexpr int kLongestIdleMs = 300'000;
constexpr int kMostStrangersLogged = 20;

// "10.0.0.7" for "ipv4:10.0.0.7:51234".
std::string AddressOf(const std::string& peer) {
  const size_t first = peer.find(':') + 1;
  return absl::StrReplaceAll(peer.substr(first, peer.rfind(':') - first),
                             {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}});
}

// One trainer may use either loopback address by turns.
std::string HostOf(const std::string& peer) {
  const std::string host = AddressOf(peer);
  return host == "127.0.0.1" || host == "::1" ? "localhost" : host;
}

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
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kLongestIdleMs);
}

// Any stranger can make gRPC log, and put text of their own in the line.
void LogForGrpc(gpr_log_func_args* line) {
  static std::atomic<int64_t> lines = 0;
  if (const int64_t count = ++lines; count <= kMostStrangersLogged) {
    spdlog::warn("gRPC: {:?}{}", line->message,
                 count == kMostStrangersLogged ? " (no more are logged)" : "");
  }
}

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const Listeners::Secure* secure) {
  if (secure == nullptr) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({secure->key, secure->certificate});
  return grpc::SslServerCredentials(options);
}

}  // namespace

void KeepGrpcRunning() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Debian's abseil checks each of gRPC's locks for deadlocks, at a tenth of a small message's
    // cost.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    gpr_set_log_function(LogForGrpc);
    grpc_init();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
}

struct Server::Port {
  Server& owner;
  int offset;
  int number = 0;
  grpc::AsyncGenericService service;
  std::vector<std::shared_ptr<grpc::Service>> guests;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues;
  std::unique_ptr<grpc::Server> server;
  std::vector<std::thread> threads;  // One for each queue.

  std::mutex mutex;
  std::condition_variable call_ended;
  int calls = 0;  // Guarded by mutex. Those that wait for a client count too.
};

// Owns itself from Await until it is done. It has one operation under way at a time, and all that
// happens to it happens on its queue's thread.
class Server::Call {
 public:
  using Tag = std::function<void(bool)>;

  static void Await(Port& port, grpc::ServerCompletionQueue& queue) {
    auto* call = new Call(port, queue);
    call->context_.AsyncNotifyWhenDone(&call->on_over_);
    port.service.RequestCall(&call->context_, &call->rpc_, &queue, &queue, &call->on_completed_);
  }

 private:
  enum class Operation { kAccept, kRead, kPause, kReply, kFinish, kNone };

  Call(Port& port, grpc::ServerCompletionQueue& queue)
      : port_(port), queue_(queue), counted_(port) {}

  void OnCompleted(bool ok) {
    switch (std::exchange(operation_, Operation::kNone)) {
      case Operation::kAccept:
        if (!ok) break;
        is_over_ = false;
        Await(port_, queue_);
        Accept();
        return;
      case Operation::kRead:
        stream_ ? OnEvent(ok) : OnRequest(ok);
        return;
      case Operation::kPause:
        Reply(stream_->Resume());
        return;
      case Operation::kReply:
        Read();  // Which fails in turn if the client is gone.
        return;
      default:
        break;
    }
    is_finished_ = true;
    if (is_over_) delete this;
  }

  // No read is under way during a pause, so this alone tells that a paused trainer has gone.
  void OnOver() {
    is_over_ = true;
    if (is_finished_) {
      delete this;
    } else if (stream_) {
      stream_->StopPausing();
    }
  }

  Sender sender() const { return {.host = HostOf(context_.peer()), .port_offset = port_.offset}; }

  void Accept() {
    const std::string& method = context_.method();
    if (!port_.owner.Allows(AddressOf(context_.peer()))) {
      Finish({grpc::StatusCode::PERMISSION_DENIED, "healthpill's --allow_from excludes this host"});
      return;
    }
    if (method == kSendEvents) {
      stream_.emplace(port_.owner.backend_, sender(), [this] {
        wake_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &on_completed_);
      });
      if (++port_.owner.streams_ > kMaxStreams) stream_->TurnAway();
    }
    if (stream_ || method == kSendTracebacks || method == kSendSourceFiles) {
      Read();
    } else {
      Finish({grpc::StatusCode::UNIMPLEMENTED, "healthpill has no such method"});
    }
  }

  void Read() {
    operation_ = Operation::kRead;
    rpc_.Read(&message_, &on_completed_);
  }

  void Reply(const std::string& reply) {
    operation_ = Operation::kReply;
    rpc_.Write(ToBuffer(reply), &on_completed_);
  }

  void OnEvent(bool received) {
    if (!received) {
      --port_.owner.streams_;
      stream_->Close([this] { Finish(grpc::Status::OK); });
      return;
    }
    const std::optional<std::string> reply = stream_->Receive(Message());
    ReleaseMessage();
    if (stream_->is_paused()) {
      operation_ = Operation::kPause;
    } else if (reply) {
      Reply(*reply);
    } else {
      Read();
    }
  }

  // Like a stream's events, a bad request is recorded and answered: an error would reach the
  // trainer.
  void OnRequest(bool received) {
    if (received) {
      auto entries = context_.method() == kSendTracebacks ? ReadTracebacks(Message())
                                                          : ReadSourceFiles(Message());
      if (!entries.ok()) {
        entries = std::vector<Entry>{Reject{.reason = std::string(entries.status().message())}};
      }
      const auto refused = std::ranges::find_if(
          *entries, [](const Entry& entry) { return std::holds_alternative<Reject>(entry); });
      if (refused != entries->end()) {
        spdlog::warn("refused from {}: {:?}", sender().host, std::get<Reject>(*refused).reason);
      }
      port_.owner.backend_.roster.Hold(sender(), *std::move(entries));
    }
    operation_ = Operation::kFinish;
    rpc_.WriteAndFinish(ToBuffer(""), {}, grpc::Status::OK, &on_completed_);
  }

  void Finish(const grpc::Status& status) {
    operation_ = Operation::kFinish;
    rpc_.Finish(status, &on_completed_);
  }

  // Valid until ReleaseMessage.
  SliceReader Message() { return slices_.Read(message_); }

  void ReleaseMessage() {
    slices_.Release();
    message_.Clear();
  }

  static grpc::ByteBuffer ToBuffer(const std::string& bytes) {
    const grpc::Slice slice(bytes);
    return {&slice, 1};
  }

  // Declared before gRPC's objects, so that the server outlives them.
  class Counted {
   public:
    explicit Counted(Port& port) : port_(port) {
      const std::scoped_lock lock(port_.mutex);
      ++port_.calls;
    }
    ~Counted() {
      const std::scoped_lock lock(port_.mutex);
      if (--port_.calls == 0) port_.call_ended.notify_all();
    }

   private:
    Port& port_;
  };

  Port& port_;
  grpc::ServerCompletionQueue& queue_;
  Counted counted_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter rpc_{&context_};
  Tag on_completed_ = [this](bool ok) { OnCompleted(ok); };
  Tag on_over_ = [this](bool) { OnOver(); };
  grpc::Alarm wake_;
  Operation operation_ = Operation::kAccept;
  bool is_finished_ = false;
  bool is_over_ = true;  // For gRPC, which says nothing of a call that never began.
  grpc::ByteBuffer message_;
  MessageSlices slices_;
  std::optional<Stream> stream_;  // Nothing for the unary calls.
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Backend backend, const Listeners& listeners) {
  KeepGrpcRunning();
  // Half the cores are left to the store and the trainers. An idle thread only adds hand-offs.
  const size_t threads =
      std::clamp<size_t>(std::thread::hardware_concurrency() / 2 / listeners.addresses.size(), 1,
                         kMostThreadsForAPort);
  std::unique_ptr<Server> server(new Server(backend, listeners));
  for (const std::string& address : listeners.addresses) {
    HP_RETURN_IF_ERROR(server->AddPort(address, threads, nullptr));
  }
  if (listeners.secure) {
    HP_RETURN_IF_ERROR(server->AddPort(listeners.secure->address, 0, &*listeners.secure));
  }
  return server;
}

Server::Server(Backend backend, Listeners listeners)
    : backend_(backend), listeners_(std::move(listeners)) {}

absl::Status Server::AddPort(const std::string& address, size_t threads,
                             const Listeners::Secure* secure) {
  auto port = std::make_unique<Port>(*this, static_cast<int>(ports_.size()));
  grpc::ServerBuilder builder;
  Configure(builder);
  builder.AddListeningPort(address, CredentialsOf(secure), &port->number);
  if (threads > 0) builder.RegisterAsyncGenericService(&port->service);
  port->guests = listeners_.make_guests();
  for (const auto& guest : port->guests) builder.RegisterService(guest.get());
  for (size_t i = 0; i < threads; ++i) port->queues.push_back(builder.AddCompletionQueue());
  port->server = builder.BuildAndStart();
  if (!port->server) return absl::UnavailableError(fmt::format("cannot listen on {}", address));

  for (const auto& queue : port->queues) {
    Call::Await(*port, *queue);
    port->threads.emplace_back([&queue = *queue] {
      void* tag = nullptr;
      for (bool ok = false; queue.Next(&tag, &ok);) {
        // A copy, since the call may delete itself.
        Call::Tag (*static_cast<Call::Tag*>(tag))(ok);
      }
    });
  }
  ports_.push_back(std::move(port));
  return absl::OkStatus();
}

bool Server::Allows(const std::string& address) {
  const auto contains = [&](const access::Network& network) { return network.Contains(address); };
  if (listeners_.allow_from.empty() || std::ranges::any_of(listeners_.allow_from, contains)) {
    return true;
  }
  if (strangers_ < kMostStrangersLogged) {
    spdlog::warn("refused a call from {}, which is outside --allow_from{}", address,
                 ++strangers_ == kMostStrangersLogged ? " (no more are logged)" : "");
  }
  return false;
}

Server::~Server() {
  backend_.debugger.Close();
  // Long enough for a short step to finish, and for what has arrived to be read.
  const auto deadline = std::chrono::system_clock::now() + std::chrono::milliseconds(500);
  for (const auto& port : ports_) port->server->Shutdown(deadline);
  for (const auto& port : ports_) {
    {
      std::unique_lock lock(port->mutex);
      port->call_ended.wait(lock, [&] { return port->calls == 0; });
    }
    for (const auto& queue : port->queues) queue->Shutdown();
    for (std::thread& thread : port->threads) thread.join();
  }
}

int Server::port(int offset) const { return ports_.at(offset)->number; }

}  // namespace healthpill::tfdbg

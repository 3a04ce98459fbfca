// The calls are asynchronous, so that a stream that waits holds no thread, and generic, so that a
// message comes as the slices in which it was read.
#include "service/ingest/tfdbg/listener.h"

#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/strings/str_replace.h"
#include "service/ingest/tfdbg/sources.h"
#include "service/ingest/wire/message_slices.h"

namespace healthpill::tfdbg {
namespace {

constexpr int kMostRefusalsLogged = 20;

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

// A reader that keeps up with small messages is woken for each, and answers each with a window
// update, which together cost more than the pill. So when it has caught up, it lets some gather.
constexpr size_t kSmallMessageBytes = 16 << 10;
constexpr auto kGathering = std::chrono::microseconds(200);
thread_local bool expects_small_messages = false;

bool AwaitEvent(grpc::ServerCompletionQueue& queue, void** tag, bool* ok) {
  if (std::exchange(expects_small_messages, false)) {
    const auto status = queue.AsyncNext(tag, ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
    if (status != grpc::CompletionQueue::TIMEOUT) return status == grpc::CompletionQueue::GOT_EVENT;
    std::this_thread::sleep_for(kGathering);
  }
  return queue.Next(tag, ok);
}

}  // namespace

struct Listener::Port {
  Listener& owner;
  int offset;
  grpc::AsyncGenericService service;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues;
  std::vector<std::thread> threads;  // One for each queue.

  std::mutex mutex;
  std::condition_variable call_ended;
  int calls = 0;  // Guarded by mutex. Those that wait for a client count too.
};

// Owns itself from Await until it is done. It has one operation under way at a time, and all that
// happens to it happens on its queue's thread.
class Listener::Call {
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
        Read();  // The read fails too if the client is gone.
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
    expects_small_messages = !reply && message_.Length() <= kSmallMessageBytes;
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
  bool is_over_ = true;  // gRPC never reports the end of a call that never began.
  grpc::ByteBuffer message_;
  wire::MessageSlices slices_;
  std::optional<Stream> stream_;  // Nothing for the unary calls.
};

Listener::Listener(Backend backend, std::vector<access::Network> allow_from)
    : backend_(backend), allow_from_(std::move(allow_from)) {}

void Listener::AddPort(grpc::ServerBuilder& builder, size_t threads) {
  Port& port = *ports_.emplace_back(std::make_unique<Port>(*this, static_cast<int>(ports_.size())));
  builder.RegisterAsyncGenericService(&port.service);
  for (size_t i = 0; i < threads; ++i) port.queues.push_back(builder.AddCompletionQueue());
}

void Listener::ServeLastPort() {
  Port& port = *ports_.back();
  for (const auto& queue : port.queues) {
    Call::Await(port, *queue);
    port.threads.emplace_back([&queue = *queue] {
      void* tag = nullptr;
      for (bool ok = false; AwaitEvent(queue, &tag, &ok);) {
        // A copy, since the call may delete itself.
        Call::Tag (*static_cast<Call::Tag*>(tag))(ok);
      }
    });
  }
}

void Listener::Drain() {
  for (const auto& port : ports_) {
    {
      std::unique_lock lock(port->mutex);
      port->call_ended.wait(lock, [&] { return port->calls == 0; });
    }
    for (const auto& queue : port->queues) queue->Shutdown();
    for (std::thread& thread : port->threads) thread.join();
  }
}

Listener::~Listener() = default;

bool Listener::Allows(const std::string& address) {
  const auto contains = [&](const access::Network& network) { return network.Contains(address); };
  if (allow_from_.empty() || std::ranges::any_of(allow_from_, contains)) return true;
  if (refusals_ < kMostRefusalsLogged) {
    spdlog::warn("refused a call from {}, which is outside --allow_from{}", address,
                 ++refusals_ == kMostRefusalsLogged ? " (no more are logged)" : "");
  }
  return false;
}

}  // namespace healthpill::tfdbg

// The baseline for the wire: a gRPC server, with gRPC's own settings, that reads each message and
// sends only the replies that the client waits for. It prints its address, on loopback.
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <cstddef>
#include <iostream>
#include <vector>

namespace healthpill::bench {
namespace {

// For graphs of one chunk. Tensors are never looked at: the tag after the wall time tells them
// apart.
bool SenderWaits(const grpc::ByteBuffer& message) {
  constexpr size_t kWallTimeBytes = 9;
  constexpr std::byte kSummaryTag{5 << 3 | 2};
  std::vector<grpc::Slice> slices;
  static_cast<void>(message.Dump(&slices));
  size_t skip = kWallTimeBytes;
  for (const grpc::Slice& slice : slices) {
    if (skip < slice.size()) return std::byte{slice.begin()[skip]} != kSummaryTag;
    skip -= slice.size();
  }
  return false;
}

class Call {
 public:
  Call(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue)
      : service_(service), queue_(queue) {
    service.RequestCall(&context_, &rpc_, &queue, &queue, this);
  }

  void OnCompleted(bool ok) {
    if (operation_ == Operation::kFinish) {
      delete this;
      return;
    }
    if (operation_ == Operation::kAccept) new Call(service_, queue_);
    if (!ok) {
      operation_ = Operation::kFinish;
      rpc_.Finish(grpc::Status::OK, this);
    } else if (operation_ == Operation::kRead && SenderWaits(message_)) {
      operation_ = Operation::kReply;
      const grpc::Slice empty;
      rpc_.Write(grpc::ByteBuffer(&empty, 1), this);
    } else {
      operation_ = Operation::kRead;
      message_.Clear();
      rpc_.Read(&message_, this);
    }
  }

 private:
  enum class Operation { kAccept, kRead, kReply, kFinish };

  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter rpc_{&context_};
  Operation operation_ = Operation::kAccept;
  grpc::ByteBuffer message_;
};

}  // namespace
}  // namespace healthpill::bench

int main() {
  using healthpill::bench::Call;
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  std::cout << "grpc://127.0.0.1:" << port << '\n' << std::flush;
  new Call(service, *queue);
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) static_cast<Call*>(tag)->OnCompleted(ok);
}

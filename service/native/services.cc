#include "service/native/services.h"

#include <fmt/format.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "proto/grpc/health.grpc.pb.h"
#include "proto/healthpill/v1/collector.grpc.pb.h"
#include "service/native/stream.h"

namespace healthpill::native {
namespace {

namespace health = grpc::health::v1;

// Open on all ports together.
class Streams {
 public:
  // Has `serve` serve a stream, unless there are too many.
  grpc::Status Count(absl::FunctionRef<grpc::Status()> serve) {
    const absl::Cleanup leave = [this] { --open_; };
    if (++open_ <= kMaxStreams) return serve();
    return {grpc::StatusCode::RESOURCE_EXHAUSTED,
            fmt::format("the limit of {} open streams is reached", kMaxStreams)};
  }

 private:
  std::atomic<int> open_ = 0;
};

class Collector final : public v1::Collector::Service {
 public:
  using Rpc = grpc::ServerReaderWriter<v1::Acknowledgement, v1::Batch>;

  Collector(Backend backend, access::Token token, std::shared_ptr<Streams> streams)
      : backend_(backend), token_(std::move(token)), streams_(std::move(streams)) {}

  grpc::Status Log(grpc::ServerContext* context, Rpc* rpc) override {
    const auto& metadata = context->client_metadata();
    const auto found = metadata.find("authorization");
    if (!token_.AdmitsBearer(found == metadata.end()
                                 ? ""
                                 : std::string_view(found->second.data(), found->second.size()))) {
      return {grpc::StatusCode::UNAUTHENTICATED,
              "the token is missing or wrong; set HEALTHPILL_TOKEN to the server's"};
    }
    return streams_->Count([&] { return Converse(rpc); });
  }

 private:
  grpc::Status Converse(Rpc* rpc) {
    Stream stream(backend_);
    for (v1::Batch batch; rpc->Read(&batch);) {
      const absl::StatusOr<v1::Acknowledgement> acknowledgement = stream.Receive(batch);
      if (!acknowledgement.ok()) {
        const absl::Status& status = acknowledgement.status();
        return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
      }
      rpc->Write(*acknowledgement);
    }
    return grpc::Status::OK;
  }

  const Backend backend_;
  const access::Token token_;
  const std::shared_ptr<Streams> streams_;
};

// gRPC has one of its own, whose threads poll every socket. Handing each read from them to ours
// costs a quarter of the speed at which large tensors come in.
class Health final : public health::Health::Service {
 public:
  explicit Health(std::shared_ptr<Streams> watchers) : watchers_(std::move(watchers)) {}

  grpc::Status Check(grpc::ServerContext*, const health::HealthCheckRequest* request,
                     health::HealthCheckResponse* response) override {
    const std::string& name = request->service();
    const bool known = name.empty() || name == v1::Collector::service_full_name() ||
                       name == "tensorflow.EventListener";
    response->set_status(known ? health::HealthCheckResponse::SERVING
                               : health::HealthCheckResponse::SERVICE_UNKNOWN);
    return known ? grpc::Status::OK : grpc::Status(grpc::StatusCode::NOT_FOUND, "no such service");
  }

  // The status never changes: the call just ends when the server does.
  grpc::Status Watch(grpc::ServerContext* context, const health::HealthCheckRequest* request,
                     grpc::ServerWriter<health::HealthCheckResponse>* rpc) override {
    return watchers_->Count([&] {
      health::HealthCheckResponse response;
      Check(context, request, &response);
      rpc->Write(response);
      while (!context->IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      return grpc::Status::CANCELLED;
    });
  }

 private:
  const std::shared_ptr<Streams> watchers_;
};

}  // namespace

std::function<Services()> ServiceMaker(Backend backend, const access::Token& token) {
  // Watchers need no token, so they must not take the trainers' places.
  return [backend, token, trainers = std::make_shared<Streams>(),
          watchers = std::make_shared<Streams>()] {
    return Services{std::make_shared<Collector>(backend, token, trainers),
                    std::make_shared<Health>(watchers)};
  };
}

}  // namespace healthpill::native

#include "service/native/services.h"

#include <chrono>
#include <thread>

#include "proto/grpc/health.grpc.pb.h"
#include "proto/healthpill/v1/collector.grpc.pb.h"
#include "service/native/stream.h"

namespace healthpill::native {
namespace {

namespace health = grpc::health::v1;

class Collector final : public v1::Collector::Service {
 public:
  explicit Collector(Backend backend) : backend_(backend) {}

  grpc::Status Log(grpc::ServerContext*,
                   grpc::ServerReaderWriter<v1::Acknowledgement, v1::Batch>* rpc) override {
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

 private:
  const Backend backend_;
};

// gRPC has one of its own, whose threads poll every socket. Handing each read from them to ours
// costs a quarter of the speed at which large tensors come in.
class Health final : public health::Health::Service {
 public:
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
    health::HealthCheckResponse response;
    Check(context, request, &response);
    rpc->Write(response);
    while (!context->IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    return grpc::Status::CANCELLED;
  }
};

}  // namespace

std::vector<std::shared_ptr<grpc::Service>> MakeServices(Backend backend) {
  return {std::make_shared<Collector>(backend), std::make_shared<Health>()};
}

}  // namespace healthpill::native

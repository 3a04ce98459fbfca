#include "service/native/collector.h"

#include "proto/healthpill/v1/collector.grpc.pb.h"
#include "service/native/stream.h"

namespace healthpill::native {
namespace {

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

}  // namespace

std::shared_ptr<grpc::Service> MakeCollector(Backend backend) {
  return std::make_shared<Collector>(backend);
}

}  // namespace healthpill::native

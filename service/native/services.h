// Serves healthpill.v1.Collector, and gRPC's health service.
#pragma once

#include <memory>
#include <vector>

#include "service/native/backend.h"

namespace grpc {
class Service;
}

namespace healthpill::native {

// Each open stream, and so each trainer, takes a thread.
std::vector<std::shared_ptr<grpc::Service>> MakeServices(Backend backend);

}  // namespace healthpill::native

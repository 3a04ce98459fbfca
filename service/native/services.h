// Serves healthpill.v1.Collector, and gRPC's health service.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "service/access/token.h"
#include "service/native/backend.h"

namespace grpc {
class Service;
}

namespace healthpill::native {

using Services = std::vector<std::shared_ptr<grpc::Service>>;

// What it returns makes one port's services. Each open stream, and so each trainer, takes a thread.
std::function<Services()> ServiceMaker(Backend backend, const access::Token& token);

}  // namespace healthpill::native

// Serves healthpill.v1.Collector.
#pragma once

#include <memory>

#include "service/native/backend.h"

namespace grpc {
class Service;
}

namespace healthpill::native {

inline constexpr const char* kServiceName = "healthpill.v1.Collector";

// Each open stream, and so each trainer, takes a thread.
std::shared_ptr<grpc::Service> MakeCollector(Backend backend);

}  // namespace healthpill::native

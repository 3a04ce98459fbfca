#include "service/ingest/wire/grpc.h"

#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <mutex>
#include <string_view>

#include "absl/synchronization/mutex.h"

#ifdef HEALTHPILL_GRPC_LOGS_TO_ABSEIL
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#endif

namespace healthpill::wire {
namespace {

constexpr int kMostLinesLogged = 20;

// Anyone who connects can make gRPC log, and put text of their own in the line.
void LogForGrpc(std::string_view line) {
  static std::atomic<int64_t> lines = 0;
  if (const int64_t count = ++lines; count <= kMostLinesLogged) {
    spdlog::warn("gRPC: {:?}{}", line, count == kMostLinesLogged ? " (no more are logged)" : "");
  }
}

#ifdef HEALTHPILL_GRPC_LOGS_TO_ABSEIL
struct GrpcLog final : absl::LogSink {
  void Send(const absl::LogEntry& entry) override { LogForGrpc(entry.text_message()); }
};

void TakeOverLog() {
  absl::InitializeLog();
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new GrpcLog());
}
#else
void TakeOverLog() {
  gpr_set_log_function([](gpr_log_func_args* line) { LogForGrpc(line->message); });
}
#endif

}  // namespace

void KeepGrpcRunning() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Debian's abseil checks each of gRPC's locks for deadlocks, at a tenth of a small message's
    // cost.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    TakeOverLog();
    grpc_init();
  });
}

}  // namespace healthpill::wire

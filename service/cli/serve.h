// `healthpill serve` and `view`: the parts of the server, put together.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/engine.h"
#include "service/analysis/monitor.h"
#include "service/cli/address.h"
#include "service/cli/terminal.h"
#include "service/debugger/debugger.h"
#include "service/http/server.h"
#include "service/native/register.h"
#include "service/store/writer.h"
#include "service/tfdbg/events_file.h"
#include "service/tfdbg/roster.h"
#include "service/tfdbg/server.h"

namespace healthpill::cli {

struct ServeOptions {
  std::filesystem::path logdir;
  std::string host = "127.0.0.1";
  bool bind_all = false;
  int debugger_port = kDebuggerPort;  // Either port may be 0 for any.
  int port = kHttpPort;
  std::string path_prefix;
  int ranks = 1;
  EngineOptions engine;
  tfdbg::Options tfdbg;
  debugger::Options debugger;
  bool write_events = false;
};

// Serves from Start until it is destroyed, which stores all that was received.
class Service {
 public:
  static absl::StatusOr<std::unique_ptr<Service>> Start(ServeOptions options);

  // Its addresses, its device, and what to paste into a trainer.
  void PrintBanner(std::ostream& out) const;

  // "host:port"
  std::string debugger_address(int port_offset = 0) const;

  // "http://host:port/prefix"
  std::string http_address() const;

  const Engine& engine() const { return *engine_; }

 private:
  explicit Service(ServeOptions options)
      : options_(std::move(options)), debugger_(options_.debugger) {}

  const ServeOptions options_;
  // Each uses those above it.
  debugger::Debugger debugger_;
  std::optional<tfdbg::EventsWriter> events_;
  std::unique_ptr<analysis::Monitor> monitor_;
  std::unique_ptr<store::Writer> writer_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<tfdbg::Roster> roster_;
  std::unique_ptr<native::Register> register_;

  std::unique_ptr<http::Server> http_;
  std::unique_ptr<tfdbg::Server> grpc_;
};

// Serves until SIGINT or SIGTERM.
absl::Status Serve(const ServeOptions& options, Terminal terminal);

// The same for a store alone, which another server may be writing to.
absl::Status View(ServeOptions options, Terminal terminal);

}  // namespace healthpill::cli

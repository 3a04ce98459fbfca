#include "service/cli/serve.h"

#include <fmt/ostream.h>
#include <spdlog/spdlog.h>

#include <csignal>
#include <sstream>

#include "kernels/status_macros.h"
#include "service/cli/address.h"
#include "service/cli/report.h"
#include "service/cli/text.h"
#include "service/native/services.h"
#include "service/store/reader.h"
#include "service/web/page.h"

namespace healthpill::cli {
namespace {

constexpr int kLastPort = 65535;

std::string CleanPrefix(const std::string& prefix) {
  const size_t first = prefix.find_first_not_of("/ ");
  if (first == std::string::npos) return "";
  return "/" + prefix.substr(first, prefix.find_last_not_of("/ ") + 1 - first);
}

absl::Status CleanAddress(ServeOptions& options) {
  HP_ASSIGN_OR_RETURN(options.host, CleanHost(options.bind_all ? WildcardHost() : options.host));
  options.path_prefix = CleanPrefix(options.path_prefix);
  return absl::OkStatus();
}

std::string HttpAddress(const ServeOptions& options, const http::Server& server) {
  return "http://" + HostAndPort(ReachableHost(options.host), server.port()) + options.path_prefix;
}

http::Routes StoreRoutes(const ServeOptions& options,
                         const std::optional<std::string>& trainers_address) {
  http::Routes routes;
  http::AddTensorBoardRoutes(options.logdir, routes);
  web::AddPageRoutes(options.logdir, trainers_address, routes);
  return routes;
}

// Made before any thread starts, so that all inherit its mask and only Wait sees the signals.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    // A closed terminal or pipe must not take the server, and so the trainer's step, with it.
    std::signal(SIGHUP, SIG_IGN);
    std::signal(SIGPIPE, SIG_IGN);
  }

  void Wait() {
    int signal = 0;
    sigwait(&signals_, &signal);
    spdlog::info("stopping");
    pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr);  // A second one ends it at once.
  }

 private:
  sigset_t signals_{};
};

void LogDiagnosis(const analysis::Diagnosis& diagnosis) {
  std::ostringstream report;
  PrintReport(diagnosis, report, /*colour=*/false);
  spdlog::error("{}", report.str());
}

// Before anything is created, so that a server that cannot start leaves nothing behind.
absl::StatusOr<std::vector<std::string>> CheckedDebuggerAddresses(const ServeOptions& options) {
  std::vector<std::string> addresses;
  for (int offset = 0; offset < options.ranks; ++offset) {
    const int port = options.debugger_port == 0 ? 0 : options.debugger_port + offset;
    if (port > kLastPort) {
      return absl::InvalidArgumentError(
          fmt::format("--ranks runs past port {}; lower --debugger_port", kLastPort));
    }
    if (port != 0 && port == options.port) {
      return absl::InvalidArgumentError(
          fmt::format("port {} is wanted for both gRPC and HTTP; pick another with --port", port));
    }
    HP_RETURN_IF_ERROR(CheckCanListen(options.host, port, "--debugger_port"));
    addresses.push_back(HostAndPort(options.host, port));
  }
  HP_RETURN_IF_ERROR(CheckCanListen(options.host, options.port, "--port"));
  return addresses;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Service>> Service::Start(ServeOptions options) {
  HP_RETURN_IF_ERROR(CleanAddress(options));
  options.engine.warn = [](const std::string& warning) { spdlog::warn("{}", warning); };
  HP_ASSIGN_OR_RETURN(const std::vector<std::string> addresses, CheckedDebuggerAddresses(options));

  std::unique_ptr<Service> service(new Service(options));
  HP_ASSIGN_OR_RETURN(service->engine_, Engine::Create(options.engine));
  // Nothing is committed before the debugger's ports open, and by then there is a monitor.
  const auto after_commit = [&service = *service](std::span<const store::Item> items) {
    if (service.events_) service.events_->Write(items);
    service.monitor_->Wake();
  };
  if (options.write_events) service->events_.emplace(options.logdir);
  HP_ASSIGN_OR_RETURN(service->writer_,
                      store::Writer::Open(options.logdir, {.after_commit = after_commit}));
  HP_ASSIGN_OR_RETURN(store::Reader monitors_reader, store::Reader::Open(options.logdir));
  service->monitor_ = std::make_unique<analysis::Monitor>(std::move(monitors_reader), LogDiagnosis);
  HP_ASSIGN_OR_RETURN(store::Reader reader, store::Reader::Open(options.logdir));
  HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> stored, reader.Attempts());
  service->register_ =
      std::make_unique<native::Register>(options.tfdbg.run, stored, *service->writer_);
  HP_ASSIGN_OR_RETURN(service->roster_,
                      tfdbg::Roster::Create(options.tfdbg, std::move(reader), *service->writer_));
  const native::Backend native{*service->engine_, *service->writer_, *service->register_,
                               service->debugger_};
  const tfdbg::Backend tfdbg{*service->engine_, *service->writer_, *service->roster_,
                             service->debugger_};
  HP_ASSIGN_OR_RETURN(
      service->grpc_,
      tfdbg::Server::Start(tfdbg, [native] { return native::MakeServices(native); }, addresses));
  http::Routes routes = StoreRoutes(options, service->debugger_address());
  http::AddDebuggerRoutes(service->debugger_, routes);
  http::AddValueRoutes(service->debugger_, routes);
  HP_ASSIGN_OR_RETURN(service->http_, http::Server::Start(options.host, options.port,
                                                          options.path_prefix, std::move(routes)));
  return service;
}

std::string Service::debugger_address(int port_offset) const {
  return HostAndPort(ReachableHost(options_.host), grpc_->port(port_offset));
}

std::string Service::http_address() const { return HttpAddress(options_, *http_); }

void Service::PrintBanner(std::ostream& out) const {
  fmt::print(out, "healthpill is serving. Stop it with Ctrl+C.\n\n");
  for (int offset = 0; offset < options_.ranks; ++offset) {
    fmt::print(out, "  debugger  grpc://{}  (rank {})\n", debugger_address(offset),
               options_.tfdbg.first_rank + offset);
  }
  fmt::print(out, "  page      {}/\n", Printable(http_address()));
  fmt::print(out, "  store     {}\n",
             Printable(std::filesystem::absolute(options_.logdir).string()));
  fmt::print(out, "  device    {}\n", engine_->description());
  fmt::print(out, R"(
With PyTorch, or Keras 3:

  with healthpill.watch(model, optimizer, address="{1}"):
  model.fit(x, y, callbacks=[healthpill.keras.Callback(address="{1}")])

With a TensorFlow Session{0}:

  from tensorflow.python import debug as tf_debug
  sess = tf_debug.TensorBoardDebugWrapperSession(sess, "{1}")
  # or, for a MonitoredSession:
  hooks = [tf_debug.TensorBoardDebugHook("{1}")]

Then:

  healthpill diagnose --logdir {2}
  healthpill pills --logdir {2}

)",
             options_.ranks > 1 ? ", with each rank's own port" : "", debugger_address(),
             ShellWord(options_.logdir.string()));
  out.flush();
}

absl::Status Serve(const ServeOptions& options, Terminal terminal) {
  StopSignals stop;
  HP_ASSIGN_OR_RETURN(const std::unique_ptr<Service> service, Service::Start(options));
  service->PrintBanner(terminal.out);
  stop.Wait();
  return absl::OkStatus();
}

absl::Status View(ServeOptions options, Terminal terminal) {
  StopSignals stop;
  HP_RETURN_IF_ERROR(store::Reader::Open(options.logdir).status());
  HP_RETURN_IF_ERROR(CleanAddress(options));
  HP_RETURN_IF_ERROR(CheckCanListen(options.host, options.port, "--port"));
  HP_ASSIGN_OR_RETURN(const auto server,
                      http::Server::Start(options.host, options.port, options.path_prefix,
                                          StoreRoutes(options, std::nullopt)));
  fmt::print(terminal.out, "healthpill is showing {} at {}/\n", ShellWord(options.logdir.string()),
             Printable(HttpAddress(options, *server)));
  terminal.out.flush();
  stop.Wait();
  return absl::OkStatus();
}

}  // namespace healthpill::cli

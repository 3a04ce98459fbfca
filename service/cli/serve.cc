#include "service/cli/serve.h"

#include <fmt/ostream.h>
#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <ctime>

#include "kernels/status_macros.h"
#include "service/ingest/files/logdir.h"
#include "service/text/text.h"

namespace healthpill::cli {
namespace {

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
    std::signal(SIGXFSZ, SIG_IGN);  // Nor a limit on the size of files, which is a full disk to us.
  }

  void Wait() {
    // Meanwhile it gives back the memory of clients that have gone, which glibc would keep. A
    // busy server would only fault it in again, and lose a tenth of its speed.
    const timespec pause{.tv_sec = 2};
    for (std::clock_t before = 0; sigtimedwait(&signals_, nullptr, &pause) < 0;
         before = std::clock()) {
      if (std::clock() - before < CLOCKS_PER_SEC / 4) malloc_trim(0);
    }
    spdlog::info("stopping");
    pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr);  // A second one ends it at once.
  }

 private:
  sigset_t signals_{};
};

// The usual soft limit of 1,024 descriptors is fewer than a large job has ranks.
void AllowManyConnections() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Without waiting for HTTP clients, which may take as long as they like.
[[noreturn]] void Exit(Terminal terminal) {
  terminal.out.flush();
  std::_Exit(EXIT_SUCCESS);
}

void PrintBanner(const server::Service& service, const server::ServeOptions& options,
                 std::ostream& out) {
  const server::Site& site = service.site();
  fmt::print(out, "healthpill is serving. Stop it with Ctrl+C.\n\n");
  for (int offset = 0; offset < options.ranks; ++offset) {
    fmt::print(out, "  debugger  grpc://{}  (rank {})\n", service.debugger_address(offset),
               options.tfdbg.first_rank + offset);
  }
  if (options.site.tls.is_set()) {
    fmt::print(out, "  TLS       {}  (the native API)\n", service.native_address());
  }
  fmt::print(out, "  page      {}\n", Printable(site.link()));
  if (site.made_up_token()) {
    fmt::print(out, "  token     export {}={}\n", server::kTokenVariable,
               ShellWord(site.token().text()));
  } else if (site.token().is_required()) {
    fmt::print(out, "  token     the one that you gave; add ?token=TOKEN to the page's address\n");
  }
  const store::Location& store = options.site.store;
  if (store.url) fmt::print(out, "  store     {}\n", Printable(store.ToString()));
  fmt::print(out, "  {:9} {}\n", store.url ? "outbox" : "store",
             Printable(std::filesystem::absolute(store.logdir).string()));
  fmt::print(out, "  device    {}\n", service.engine().description());
  fmt::print(out, R"(
With PyTorch, or Keras 3:

  with healthpill.watch(model, optimizer, address="{3}"):
  model.fit(x, y, callbacks=[healthpill.keras.Callback(address="{3}")])

With a TensorFlow Session{0}:

  from tensorflow.python import debug as tf_debug
  sess = tf_debug.TensorBoardDebugWrapperSession(sess, "{1}")
  # or, for a MonitoredSession:
  hooks = [tf_debug.TensorBoardDebugHook("{1}")]

Then:

  healthpill diagnose {2}
  healthpill pills {2}

)",
             options.ranks > 1 ? ", with each rank's own port" : "", service.debugger_address(),
             StoreFlag(store), service.native_address());
  out.flush();
}

}  // namespace

absl::Status Serve(const server::ServeOptions& options, Terminal terminal) {
  StopSignals stop;
  AllowManyConnections();
  HP_ASSIGN_OR_RETURN(const std::unique_ptr<server::Service> service,
                      server::Service::Start(options));
  if (!service->site().is_on_loopback() && options.allow_from.empty()) {
    spdlog::warn(
        "TensorFlow's protocol has no token, so whoever reaches the debugger port can add pills; "
        "--allow_from limits that");
  }
  PrintBanner(*service, options, terminal.out);
  stop.Wait();
  service->StopIngest();
  Exit(terminal);
}

absl::Status View(const server::SiteOptions& options, Terminal terminal) {
  HP_RETURN_IF_ERROR(store::OpenReaders(files::WithFiles(options.store, {})).status());
  StopSignals stop;
  HP_ASSIGN_OR_RETURN(server::Site site, server::Site::Plan(options));
  HP_RETURN_IF_ERROR(site.ChooseToken(std::nullopt));
  HP_RETURN_IF_ERROR(site.Start({}, {}));
  fmt::print(terminal.out, "healthpill is showing {} at {}\n", ShellWord(options.store.ToString()),
             Printable(site.link()));
  terminal.out.flush();
  stop.Wait();
  Exit(terminal);
}

}  // namespace healthpill::cli

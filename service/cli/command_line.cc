#include "service/cli/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "service/cli/demo.h"
#include "service/cli/diagnose.h"
#include "service/cli/pills.h"
#include "service/cli/runs.h"
#include "service/cli/selftest.h"
#include "service/cli/serve.h"
#include "service/cli/show.h"

namespace healthpill::cli {
namespace {

constexpr int kErrorExit = 2;
constexpr const char* kDefaultLogdir = "healthpill-logs";

// The shell leaves a tilde alone after `--logdir=`, and inside quotes.
std::string ExpandHome(const std::string& path) {
  const char* home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe): no thread has started.
  const bool under_home = path == "~" || path.starts_with("~/");
  return under_home && home != nullptr ? home + path.substr(1) : path;
}

std::string Trim(const std::string& text) { return std::string(absl::StripAsciiWhitespace(text)); }

void AddLogdir(CLI::App& command, std::filesystem::path& logdir) {
  logdir = kDefaultLogdir;
  command
      .add_option_function<std::string>(
          "--logdir", [&](const std::string& path) { logdir = ExpandHome(path); },
          "The store's folder")
      ->type_name("DIR")
      ->default_str(kDefaultLogdir);
}

void AddPattern(CLI::App& command, const std::string& flag, NamePattern& pattern,
                const std::string& help) {
  const auto parse = [&pattern, flag](const std::string& regex) {
    absl::StatusOr<NamePattern> parsed = NamePattern::Parse(regex);
    if (!parsed.ok()) throw CLI::ValidationError(flag, std::string(parsed.status().message()));
    pattern = *std::move(parsed);
  };
  command.add_option_function<std::string>(flag, parse, help)->type_name("REGEX");
}

// The first choice is the default.
template <class Enum>
void AddChoice(CLI::App& command, const std::string& flag, Enum& value,
               const std::vector<std::pair<std::string, Enum>>& choices, const std::string& help) {
  const auto choose = [&value, choices](const std::string& name) {
    value = std::find_if(choices.begin(), choices.end(), [&](const auto& choice) {
              return choice.first == name;
            })->second;
  };
  command.add_option_function<std::string>(flag, choose, help)
      ->transform(CLI::IsMember(choices, CLI::ignore_case).description(""))
      ->type_name(absl::StrJoin(choices, "|",
                                [](std::string* out, const auto& choice) { *out += choice.first; }))
      ->default_str(choices[0].first);
}

void AddRole(CLI::App& command, std::optional<Role>& role, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(kRoles);
  for (size_t i = 0; i < kRoles; ++i) names.emplace_back(Name(static_cast<Role>(i)));
  command
      .add_option_function<std::string>(
          "--role", [&role](const std::string& name) { role = ParseRole(name); }, help)
      ->transform(CLI::IsMember(names, CLI::ignore_case).description(""))
      ->type_name(absl::StrJoin(names, "|"));
}

CLI::Option* AddSize(CLI::App& command, const std::string& flag, size_t& bytes,
                     const std::string& help) {
  return command.add_option(flag, bytes, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->type_name("SIZE")
      ->default_str(std::to_string(bytes >> 20) + "MiB");
}

CLI::Validator AtLeast(int64_t least) {
  return {[least](const std::string& text) {
            int64_t value = 0;
            const bool valid = CLI::detail::lexical_cast(Trim(text), value) && value >= least;
            return valid ? ""
                         : text + " is not a whole number of " + std::to_string(least) + " or more";
          },
          ""};
}

void AddServeFlags(CLI::App& command, ServeOptions& options) {
  command.option_defaults()->always_capture_default();
  AddLogdir(command, options.logdir);
  const auto port = CLI::Range(0, 65535).description("");
  command
      .add_option("--debugger_port", options.debugger_port, "The gRPC port for trainers; 0 for any")
      ->check(port);
  command.add_option("--port", options.port, "The HTTP port; 0 for any")->check(port);
  CLI::Option* host = command.add_option("--host", options.host, "The address to listen on");
  command
      .add_flag("--bind_all", options.bind_all,
                "Listen on every address, for trainers on other machines")
      ->excludes(host);
  command.add_option("--path_prefix", options.path_prefix, "What every HTTP path begins with");

  command
      .add_option("--run", options.tfdbg.run,
                  "The run's name; by default a unique one for each host")
      ->transform(Trim);
  command
      .add_option("--ranks", options.ranks,
                  "Listen on this many consecutive ports, one for each rank")
      ->check(AtLeast(1));
  command.add_option("--first_rank", options.tfdbg.first_rank, "The rank of the first port")
      ->check(AtLeast(0));
  AddPattern(command, "--watch", options.tfdbg.watch, "Watch only the tensors whose names match");
  command.add_option("--every", options.tfdbg.every, "Watch only every Nth iteration")
      ->check(AtLeast(1));

  EngineOptions& engine = options.engine;
  AddChoice(command, "--device", engine.device,
            {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
            "Where large tensors are reduced");
  command.add_option("--gpus", engine.gpus, "The GPUs to use, such as 0,1")
      ->delimiter(',')
      ->transform(Trim)
      ->check(AtLeast(0))
      ->default_str("0");
  AddSize(command, "--gpu_min_bytes", engine.gpu_min_bytes, "Smaller payloads stay on the CPU");
  AddSize(command, "--gpu_device_bytes", engine.budget.device_bytes,
          "The device memory to take on each GPU")
      ->check(AtLeast(Card::kSmallestBudget));
  AddSize(command, "--gpu_pinned_bytes", engine.budget.pinned_bytes,
          "The pinned host memory to take for each GPU")
      ->check(AtLeast(Card::kSmallestBudget));
}

void AddPillsFlags(CLI::App& command, PillsOptions& options) {
  using enum PillsOptions::Format;
  AddLogdir(command, options.logdir);
  command.add_option("--run", options.run, "Only this run");
  CLI::Option* rank = command.add_option("--rank", options.rank, "Only this rank");
  command.add_option("--step", options.filter.step, "Only this step");
  AddPattern(command, "--tensor", options.filter.tensor, "Only tensors whose names match");
  AddRole(command, options.filter.role, "Only tensors of this role");
  command
      .add_flag("--merge_shards", options.merge_shards,
                "Merge the ranks' shards of a tensor into one pill")
      ->excludes(rank);
  command.add_flag("--bad", options.filter.only_bad, "Only tensors with a NaN or an Inf");
  AddChoice(command, "--format", options.format,
            {{"table", kTable}, {"jsonl", kJsonl}, {"csv", kCsv}}, "How to print");
}

void AddDiagnoseFlags(CLI::App& command, DiagnoseOptions& options) {
  using enum DiagnoseOptions::Format;
  AddLogdir(command, options.logdir);
  command.add_option("--run", options.run, "By default the one last written to");
  command.add_option("--step", options.step, "Judge this step alone");
  AddChoice(command, "--format", options.format, {{"text", kText}, {"json", kJson}},
            "How to print");
}

void AddShowFlags(CLI::App& command, ShowOptions& options) {
  command.add_option("tensor", options.tensor, "Its name, with or without the slot")->required();
  AddLogdir(command, options.logdir);
  command.add_option("--run", options.run, "By default the one last written to");
  command.add_option("--rank", options.rank, "By default the lowest that has the tensor");
  AddRole(command, options.role, "By default the tensor itself, not its gradient");
}

}  // namespace

int Run(std::vector<std::string> arguments, Terminal terminal) {
  CLI::App app("A debug server that finds where training went wrong.", "healthpill");
  app.set_version_flag("--version", "healthpill " HEALTHPILL_VERSION);
  app.require_subcommand(0, 1);
  absl::Status status;

  ServeOptions serve;
  AddServeFlags(*app.add_subcommand("serve", "Receive tensors from trainers, and store their pills")
                     ->callback([&] { status = Serve(serve, terminal.out); }),
                serve);

  std::filesystem::path runs_logdir;
  AddLogdir(*app.add_subcommand("runs", "List the stored runs")->callback([&] {
    status = PrintRuns(runs_logdir, terminal);
  }),
            runs_logdir);

  PillsOptions pills;
  AddPillsFlags(*app.add_subcommand("pills", "Print stored pills")->callback([&] {
    status = PrintPills(pills, terminal);
  }),
                pills);

  DiagnoseOptions diagnose;
  int exit_status = 0;
  CLI::App& diagnose_command = *app.add_subcommand(
      "diagnose", "Say whether a run went wrong, where and why; exits with 1 if it did");
  AddDiagnoseFlags(diagnose_command, diagnose);
  diagnose_command.callback([&] {
    const absl::StatusOr<int> verdict = PrintDiagnosis(diagnose, terminal);
    status = verdict.status();
    exit_status = verdict.value_or(kErrorExit);
  });

  ShowOptions show;
  AddShowFlags(
      *app.add_subcommand("show", "Print one tensor's history, inputs, consumers and source")
           ->callback([&] { status = ShowTensor(show, terminal); }),
      show);

  std::string demo_logdir;
  app.add_subcommand("demo", "Replay a recorded run that diverges, and diagnose it")
      ->callback([&] { status = RunDemo(ExpandHome(demo_logdir), terminal); })
      ->add_option("--logdir", demo_logdir, "Keep the store in this folder")
      ->type_name("DIR");

  app.add_subcommand("selftest", "Check the CPU and every GPU, and print their speeds")
      ->callback([&] { status = RunSelftest(terminal.out); });

  try {
    std::reverse(arguments.begin(), arguments.end());  // As CLI11 wants them.
    app.parse(arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error, terminal.out, terminal.notes) == 0 ? 0 : kErrorExit;
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (app.get_subcommands().empty()) {
    terminal.notes << app.help();
    return kErrorExit;
  }
  if (!terminal.out.flush()) status.Update(absl::DataLossError("the output could not be written"));
  if (status.ok()) return exit_status;
  terminal.notes << "healthpill: " << status.message() << '\n';
  return kErrorExit;
}

}  // namespace healthpill::cli

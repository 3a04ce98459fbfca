#include "service/cli/debug.h"

#include <fmt/ostream.h>
#include <fmt/ranges.h>
#include <httplib.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>

#include "kernels/status_macros.h"
#include "service/access/http_client.h"
#include "service/model/json.h"
#include "service/server/address.h"
#include "service/server/files.h"
#include "service/server/site.h"
#include "service/text/text.h"

namespace healthpill::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kPollPause = std::chrono::milliseconds(20);
// A command that should end in a pause waits this long to show it.
constexpr auto kShortWait = std::chrono::seconds(2);

class Api {
 public:
  Api(access::Url url, const access::Token& token)
      : url_(std::move(url)),
        client_(access::MakeHttpClient(url_.host, *url_.port, url_.scheme == "https")) {
    if (token.is_required()) client_->set_bearer_token_auth(token.text());
    client_->set_connection_timeout(5);
    client_->set_read_timeout(120);
  }

  absl::StatusOr<std::string> Get(const std::string& path, const httplib::Params& query = {}) {
    return BodyOf(client_->Get(url_.path + path, query, httplib::Headers()));
  }

  absl::StatusOr<Json> GetJson(const std::string& path, const httplib::Params& query = {}) {
    HP_ASSIGN_OR_RETURN(const std::string body, Get(path, query));
    return Json::parse(body);
  }

  absl::StatusOr<Json> Post(const std::string& path, const Json& arguments) {
    HP_ASSIGN_OR_RETURN(
        const std::string body,
        BodyOf(client_->Post(url_.path + path, Dump(arguments), "application/json")));
    return Json::parse(body);
  }

 private:
  absl::StatusOr<std::string> BodyOf(httplib::Result result) const {
    if (result && result->status == 200) return std::move(result->body);
    HP_RETURN_IF_ERROR(access::CheckTrusted(result.error(), Printable(url_.host)));
    const Json error = Json::parse(result ? result->body : "", nullptr, /*allow_exceptions=*/false);
    if (error.contains("error"))
      return absl::InvalidArgumentError(Printable(error["error"].get<std::string>()));
    return absl::UnavailableError(
        fmt::format("no healthpill answers at {}; give --server the host and the HTTP --port of "
                    "`healthpill serve`, with https:// if it has TLS",
                    Printable(access::HostAndPort(url_.host, *url_.port))));
  }

  const access::Url url_;
  const std::unique_ptr<httplib::ClientImpl> client_;
};

std::string Text(const Json& json) { return Printable(json.get<std::string>()); }

std::string OnRank(const Json& rank) { return rank.is_null() ? "" : " on rank " + rank.dump(); }

std::string Typed(const Json& row) {
  return fmt::format("{} {}{}", Text(row["tensor"]),
                     row["dtype"].is_null() ? "" : Text(row["dtype"]),
                     row["shape"].is_null() ? "" : row["shape"].dump());
}

std::vector<std::string> PauseLines(const Json& pause) {
  const Json& at = pause["at"];
  std::vector<std::string> lines = {
      fmt::format("run {}, rank {}, step {}, {} ({})", Text(pause["run"]), pause["rank"].dump(),
                  pause["step"].dump(), at.is_null() ? "before it runs" : "at " + Typed(at),
                  Text(pause["reason"]))};
  if (at.is_null()) return lines;
  std::vector<std::string> fields;
  for (const char* field : {"nan", "neg_inf", "pos_inf", "min", "max", "mean"}) {
    const Json& value = at[field];
    if (value.is_number_float()) fields.push_back(fmt::format("{} {}", field, Number(value)));
    if (value.is_number_integer() && value != 0)
      fields.push_back(fmt::format("{} {}", field, value.dump()));
  }
  if (!fields.empty()) lines.push_back(fmt::format("  {}", fmt::join(fields, ", ")));
  lines.push_back(pause["has_value"]
                      ? "  healthpill debug value " + ShellWord(at["tensor"].get<std::string>())
                      : "  its value is not kept: it holds no numbers, or is past --keep_bytes");
  return lines;
}

std::string OrderText(const Json& order) {
  std::string kind = order["kind"];
  if (kind == "until") return "continue until " + Text(order["condition"]);
  if (kind.starts_with("next_"))
    return "pause after " + Counted(order["count"], kind.substr(kind.find('_') + 1));
  return kind;
}

void PrintState(const Json& state, Terminal terminal) {
  Sections sections(terminal.colour);
  for (const Json& pause : state["paused"]) sections.Add("Paused", PauseLines(pause));
  if (state["paused"].empty()) sections.Add("Paused", {"no trainer"});
  std::vector<std::string> lines;
  for (const Json& order : state["orders"])
    lines.push_back(OrderText(order) + OnRank(order["rank"]));
  sections.Add("Next", std::exchange(lines, {}));
  for (const Json& rule : state["rules"]) {
    lines.push_back(fmt::format("{}: {} {}{}{}", rule["id"].dump(), Text(rule["kind"]),
                                ShellWord(rule["pattern"].get<std::string>()),
                                rule["condition"].is_null() ? "" : " if " + Text(rule["condition"]),
                                OnRank(rule["rank"])));
  }
  sections.Add("Rules", lines);
  const Json& values = state["values"];
  if (const int64_t lost = values["evicted"].get<int64_t>() + values["refused"].get<int64_t>();
      lost > 0) {
    sections.Add("Values", {fmt::format("{} found no room in --keep_bytes, which is {}", lost,
                                        values["budget"].dump())});
  }
  terminal.out << sections.text();
}

Json ArgumentsOf(const DebugOptions& options) {
  const std::string& command = options.command;
  Json arguments = Json::object();
  if (options.rank) arguments["rank"] = *options.rank;
  if (options.id) arguments["id"] = *options.id;
  if (options.pattern) arguments["pattern"] = *options.pattern;
  if (options.condition)
    arguments[command == "continue" ? "until" : "condition"] = *options.condition;
  if (command == "step") arguments.update({{"to", options.to}, {"count", options.count}});
  return arguments;
}

absl::Status Control(Api& api, const DebugOptions& options, Terminal terminal) {
  const std::string& command = options.command;
  const bool only_looks = command == "status" || command == "wait";
  HP_ASSIGN_OR_RETURN(Json state, only_looks
                                      ? api.GetJson("/api/debugger")
                                      : api.Post("/api/debugger/" + command, ArgumentsOf(options)));
  const bool expects_pause =
      command == "pause" || command == "step" || (command == "continue" && options.condition);
  const Clock::time_point deadline = command == "wait" ? Clock::time_point::max()
                                     : expects_pause   ? Clock::now() + kShortWait
                                                       : Clock::now();
  const auto is_awaited = [&](const Json& pause) {
    return !options.rank || pause["rank"] == *options.rank;
  };
  while (std::ranges::none_of(state["paused"], is_awaited) && Clock::now() < deadline) {
    std::this_thread::sleep_for(kPollPause);
    HP_ASSIGN_OR_RETURN(state, api.GetJson("/api/debugger"));
  }
  if (options.json) {
    terminal.out << Dump(state) << '\n';
  } else {
    PrintState(state, terminal);
  }
  return absl::OkStatus();
}

std::string Heading(const Json& value) {
  return fmt::format("{} of run {}, rank {}, step {}", Typed(value), Text(value["run"]),
                     value["rank"].dump(), value["step"].dump());
}

absl::Status ListValues(Api& api, const DebugOptions& options, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const Json values, api.GetJson("/api/values"));
  if (options.json) {
    terminal.out << Dump(values) << '\n';
    return absl::OkStatus();
  }
  for (const Json& value : values) terminal.out << Heading(value) << '\n';
  if (values.empty())
    terminal.notes << "No value is kept. `healthpill debug keep REGEX` keeps some.\n";
  return absl::OkStatus();
}

httplib::Params QueryOf(const DebugOptions& options) {
  const bool saves = !options.save.empty();
  httplib::Params query = {{"format", saves               ? "npy"
                                      : options.nonfinite ? "nonfinite"
                                      : options.json      ? "json"
                                                          : "text"}};
  const auto add = [&](const char* field, const auto& value) {
    if (value) query.emplace(field, fmt::to_string(*value));
  };
  add("tensor", options.tensor);
  add("slice", options.slice);
  add("run", options.run);
  add("rank", options.rank);
  add("step", options.step);
  add("order", options.order);
  if (options.role) query.emplace("role", Name(*options.role));
  return query;
}

absl::Status ShowValue(Api& api, const DebugOptions& options, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(const std::string body, api.Get("/api/value", QueryOf(options)));
  if (!options.save.empty()) return server::WriteFile(options.save, body);
  if (options.json) {
    terminal.out << body << '\n';
    return absl::OkStatus();
  }
  const Json value = Json::parse(body);
  terminal.notes << Heading(value) << '\n';
  if (!options.nonfinite) {
    terminal.out << value["text"].get<std::string>() << '\n';
    return absl::OkStatus();
  }
  const Json& found = value["nonfinite"];
  for (const Json& element : found["first"]) {
    fmt::print(terminal.out, "{} {}\n", element["index"].dump(), Text(element["value"]));
  }
  fmt::print(terminal.notes, "{}, of which {} listed\n",
             Counted(found["count"], "non-finite element"), found["first"].size());
  return absl::OkStatus();
}

}  // namespace

absl::Status Debug(const DebugOptions& options, Terminal terminal) {
  HP_ASSIGN_OR_RETURN(access::Url url, server::ParseAddress(options.server, server::kHttpPort));
  HP_ASSIGN_OR_RETURN(const access::Token token, server::GivenToken(options.token_file));
  Api api(std::move(url), token);
  if (options.command != "value") return Control(api, options, terminal);
  return options.tensor ? ShowValue(api, options, terminal) : ListValues(api, options, terminal);
}

}  // namespace healthpill::cli

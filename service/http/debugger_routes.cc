// Each control of the debugger, as a POST that answers with the state after it.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "kernels/status_macros.h"
#include "service/debugger/debugger.h"
#include "service/http/route.h"

namespace healthpill::http {
namespace {

using debugger::Condition;
using debugger::Debugger;
using debugger::Order;
using debugger::Rule;

// In the order of their enums.
constexpr std::array kOrderNames = {"run", "pause", "next_run", "next_tensor", "until"};
constexpr std::array kRuleNames = {"break", "watch", "unwatch", "keep"};

Json RankJson(debugger::Ranks rank) { return rank ? Json(*rank) : Json(); }
Json ConditionJson(const std::optional<Condition>& condition) {
  return condition ? Json(condition->text()) : Json();
}

Json OrderJson(const Order& order, debugger::Ranks rank) {
  return {{"rank", RankJson(rank)},
          {"kind", kOrderNames.at(static_cast<size_t>(order.kind))},
          {"count", order.count},
          {"condition", ConditionJson(order.condition)}};
}

Json StateJson(Debugger& debugger) {
  const Debugger::State state = debugger.state();
  Json paused = Json::array();
  for (const auto& [ticket, stop] : state.paused) {
    paused.push_back({{"id", static_cast<uint64_t>(ticket)},
                      {"run", stop.attempt->run},
                      {"rank", stop.attempt->rank},
                      {"step", stop.step.number},
                      {"reason", stop.reason},
                      {"at", stop.tensor ? ToJson(*stop.attempt, stop.step, *stop.tensor) : Json()},
                      {"has_value", stop.value && stop.value->is_full()}});
  }
  Json orders = Json::array({OrderJson(state.order, std::nullopt)});
  for (const auto& [rank, order] : state.orders_by_rank) orders.push_back(OrderJson(order, rank));
  Json rules = Json::array();
  for (const Rule& rule : state.rules) {
    rules.push_back({{"id", rule.id},
                     {"kind", kRuleNames.at(static_cast<size_t>(rule.kind))},
                     {"pattern", rule.tensors.text()},
                     {"rank", RankJson(rule.rank)},
                     {"condition", ConditionJson(rule.condition)}});
  }
  const debugger::Values::Usage usage = debugger.values().usage();
  return {{"paused", paused},
          {"orders", orders},
          {"rules", rules},
          {"values",
           {{"budget", usage.budget},
            {"used", usage.used},
            {"evicted", usage.evicted},
            {"refused", usage.refused}}}};
}

// All that any control takes.
struct Arguments {
  debugger::Ranks rank;
  std::optional<int64_t> id;
  int64_t count = 1;
  std::string to = "run";
  std::optional<NamePattern> pattern;
  std::optional<Condition> condition;
};

absl::Status ReadArgument(const std::string& key, const Json& value, Arguments& arguments) {
  if (key == "rank" || key == "id" || key == "count") {
    const int64_t least = key == "rank" ? 0 : 1;
    if (!value.is_number_integer() || value.get<int64_t>() < least) {
      return absl::InvalidArgumentError(
          fmt::format("{} must be a whole number from {}", key, least));
    }
    (key == "rank" ? arguments.rank.emplace()
     : key == "id" ? arguments.id.emplace()
                   : arguments.count) = value;
  } else if (!value.is_string()) {
    return absl::InvalidArgumentError(key + " must be text");
  } else if (key == "pattern") {
    HP_ASSIGN_OR_RETURN(arguments.pattern, NamePattern::Parse(value));
  } else if (key == "to") {
    arguments.to = value;
  } else {
    HP_ASSIGN_OR_RETURN(arguments.condition, Condition::Parse(value));
  }
  return absl::OkStatus();
}

// A key that is misspelt is refused, or else a control for one rank could act on all.
absl::StatusOr<Arguments> ReadArguments(const Request& request,
                                        const std::vector<std::string>& keys) {
  const Json body = request.body.empty()
                        ? Json::object()
                        : Json::parse(request.body, nullptr, /*allow_exceptions=*/false);
  if (!body.is_object()) return absl::InvalidArgumentError("the body is no JSON object");
  Arguments arguments;
  for (const auto& [key, value] : body.items()) {
    if (std::ranges::count(keys, key) == 0) {
      return absl::InvalidArgumentError(
          fmt::format("{:?} is none of {}", key, fmt::join(keys, ", ")));
    }
    if (!value.is_null()) HP_RETURN_IF_ERROR(ReadArgument(key, value, arguments));
  }
  return arguments;
}

absl::Status Pause(Debugger& debugger, const Arguments& given) {
  debugger.Give({Order::Kind::kPause}, given.rank);
  return absl::OkStatus();
}

absl::Status Continue(Debugger& debugger, const Arguments& given) {
  debugger.Give({given.condition ? Order::Kind::kUntil : Order::Kind::kRun, 1, given.condition},
                given.rank);
  return absl::OkStatus();
}

absl::Status StepOn(Debugger& debugger, const Arguments& given) {
  if (given.to != "run" && given.to != "tensor")
    return absl::InvalidArgumentError(R"(to must be "run" or "tensor")");
  debugger.Give({given.to == "run" ? Order::Kind::kNextRun : Order::Kind::kNextTensor, given.count},
                given.rank);
  return absl::OkStatus();
}

template <Rule::Kind kKind>
absl::Status AddRule(Debugger& debugger, const Arguments& given) {
  if (!given.pattern) return absl::InvalidArgumentError("the pattern is missing");
  debugger.Add({kKind, *given.pattern, given.rank, given.condition});
  return absl::OkStatus();
}

absl::Status Clear(Debugger& debugger, const Arguments& given) { return debugger.Remove(given.id); }

}  // namespace

void AddDebuggerRoutes(Debugger& debugger, Routes& routes) {
  routes.push_back({"GET", "/api/debugger",
                    [&debugger](const Request&) { return JsonResponse(StateJson(debugger)); }});
  const auto add = [&](const std::string& name,
                       absl::Status (*control)(Debugger&, const Arguments&),
                       const std::vector<std::string>& keys) {
    const auto answer = [&debugger, control,
                         keys](const Request& request) -> absl::StatusOr<Response> {
      HP_ASSIGN_OR_RETURN(const Arguments arguments, ReadArguments(request, keys));
      HP_RETURN_IF_ERROR(control(debugger, arguments));
      return JsonResponse(StateJson(debugger));
    };
    routes.push_back({"POST", "/api/debugger/" + name, answer});
  };
  add("pause", Pause, {"rank"});
  add("continue", Continue, {"rank", "until"});
  add("step", StepOn, {"rank", "to", "count"});
  add("break", AddRule<Rule::Kind::kBreak>, {"pattern", "rank", "condition"});
  add("watch", AddRule<Rule::Kind::kWatch>, {"pattern", "rank"});
  add("unwatch", AddRule<Rule::Kind::kUnwatch>, {"pattern", "rank"});
  add("keep", AddRule<Rule::Kind::kKeep>, {"pattern", "rank"});
  add("clear", Clear, {"id"});
}

}  // namespace healthpill::http

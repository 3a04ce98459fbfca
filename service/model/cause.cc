#include "service/model/cause.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "service/model/json.h"
#include "service/model/op_traits.h"

namespace healthpill {
namespace {

Json TensorJson(const std::optional<Record>& record) {
  const Pill* pill = record ? std::get_if<Pill>(&record->summary) : nullptr;
  if (pill == nullptr) return nullptr;
  return {{"name", record->tensor},
          {"role", Name(record->role)},
          {"device", record->device},
          {"dtype", Name(record->dtype.value())},
          {"shape", record->shape.value()},
          {"counts",
           {pill->nan, pill->neg_inf, pill->negative, pill->zero, pill->positive, pill->pos_inf}},
          {"numbers",
           {JsonNumber(pill->min), JsonNumber(pill->max), JsonNumber(pill->mean),
            JsonNumber(pill->variance)}}};
}

double NumberIn(const Json& json) {
  return json.is_string() ? std::strtod(json.get<std::string>().c_str(), nullptr)
                          : json.get<double>();
}

std::optional<Record> TensorIn(const Json& json, const Cause& cause) {
  if (json.is_null()) return std::nullopt;
  const auto counts = json.at("counts").get<std::array<uint64_t, 6>>();
  Pill pill{0, counts[0], counts[1], counts[2], counts[3], counts[4], counts[5]};
  pill.count = pill.finite() + pill.nonfinite();
  const Json& numbers = json.at("numbers");
  pill.min = NumberIn(numbers.at(0));
  pill.max = NumberIn(numbers.at(1));
  pill.mean = NumberIn(numbers.at(2));
  pill.variance = NumberIn(numbers.at(3));
  return Record{.step = cause.step,
                .order = cause.order,
                .device = json.at("device"),
                .tensor = json.at("name"),
                .role = ParseRole(json.at("role").get<std::string>()).value_or(Role::kOther),
                .dtype = ParseDType(json.at("dtype").get<std::string>()),
                .shape = json.at("shape").get<Shape>(),
                .summary = pill};
}

Json LineJson(const SourceLine& source) {
  return Json::array({source.file, source.line, source.text});
}

SourceLine LineIn(const Json& json) { return {json.at(0), json.at(1), json.at(2)}; }

}  // namespace

int Merit(const Cause& cause) {
  if (cause.op.empty() || (TraitsOfOp(cause.op) & op::kLeavesMemoryAsItIs) != 0) return 0;
  if (cause.is_opaque()) return 1;
  return cause.hidden_by.empty() ? 3 : 2;
}

Fact ToFact(const Cause& cause) {
  Json json = {{"order", cause.order},
               {"tensor", cause.tensor},
               {"op", cause.op},
               {"is_backward", cause.is_backward},
               {"hidden_by", cause.hidden_by},
               {"output", TensorJson(cause.output)},
               {"inputs", Json::array()},
               {"frames", Json::array()},
               {"rows", cause.rows}};
  for (const Input& input : cause.inputs) {
    json["inputs"].push_back(Json::array({input.tensor, TensorJson(input.record), input.kind}));
  }
  for (const SourceLine& frame : cause.frames) json["frames"].push_back(LineJson(frame));
  for (const auto& [op, source] : cause.candidates) {
    json["candidates"].push_back(Json::array({op, source ? LineJson(*source) : Json()}));
  }
  // A fact replaces one with the same subject.
  const std::string subject = cause.tensor.empty() ? std::to_string(Merit(cause)) : cause.tensor;
  return {std::string(Fact::kCause), fmt::format("{} {}", cause.order, subject), cause.step,
          Dump(json)};
}

std::optional<Cause> ToCause(const Fact& fact) try {
  if (fact.kind != Fact::kCause) return std::nullopt;
  const Json json = Json::parse(fact.value);
  Cause cause{fact.step,     json.at("order"),       json.at("tensor"),
              json.at("op"), json.at("is_backward"), json.at("hidden_by")};
  cause.output = TensorIn(json.at("output"), cause);
  for (const Json& input : json.at("inputs")) {
    cause.inputs.push_back({input.at(0), TensorIn(input.at(1), cause), input.at(2)});
  }
  for (const Json& frame : json.at("frames")) cause.frames.push_back(LineIn(frame));
  for (const Json& candidate : json.value("candidates", Json::array())) {
    const Json& line = candidate.at(1);
    cause.candidates.push_back(
        {candidate.at(0), line.is_null() ? std::nullopt : std::optional(LineIn(line))});
  }
  json.at("rows").get_to(cause.rows);
  return cause;
} catch (const Json::exception&) {
  return std::nullopt;
}

Fact ToFact(const ToldFailure& failure) {
  const Json json = {{"role", Name(failure.origin.role)},
                     {"is_divergence", failure.is_divergence},
                     {"why", failure.why},
                     {"source", failure.source ? LineJson(*failure.source) : Json()}};
  return {std::string(Fact::kFailure), failure.origin.tensor, failure.origin.step, Dump(json)};
}

std::optional<ToldFailure> ToFailure(const Fact& fact) try {
  if (fact.kind != Fact::kFailure) return std::nullopt;
  const Json json = Json::parse(fact.value);
  const Role role = ParseRole(json.at("role").get<std::string>()).value_or(Role::kOther);
  const Json& source = json.at("source");
  return ToldFailure{{.step = fact.step, .tensor = fact.subject, .role = role},
                     json.at("is_divergence"),
                     json.at("why"),
                     source.is_null() ? std::nullopt : std::optional(LineIn(source))};
} catch (const Json::exception&) {
  return std::nullopt;
}

}  // namespace healthpill

// The values that are kept.
#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "kernels/status_macros.h"
#include "service/debugger/debugger.h"
#include "service/debugger/value_formats.h"
#include "service/http/route.h"

namespace healthpill::http {
namespace {

using debugger::KeptValue;
using debugger::Value;
using debugger::Values;

constexpr size_t kMostListed = 1000;
constexpr int64_t kMostElementsInJson = 1 << 18;

Json Describe(const KeptValue& kept) {
  const Record& record = kept.record;
  return {{"run", kept.attempt->run},     {"rank", kept.attempt->rank}, {"step", record.step},
          {"order", record.order},        {"tensor", record.tensor},    {"role", Name(record.role)},
          {"dtype", Name(*record.dtype)}, {"shape", *record.shape}};
}

Json NumberJson(const debugger::Number& number) {
  if (const auto* real = std::get_if<double>(&number)) return JsonNumber(*real);
  return std::visit([](auto integer) { return Json(integer); }, number);
}

absl::StatusOr<Json> Elements(const Value& value) {
  const int64_t size = value.size();
  if (size > kMostElementsInJson) {
    return absl::InvalidArgumentError(fmt::format(
        "JSON takes up to {} elements, and these are {}; take a slice, or the format npy",
        kMostElementsInJson, size));
  }
  Json elements = Json::array();
  for (int64_t n = 0; n < size; ++n) {
    elements.push_back(
        IsComplex(value.dtype())
            ? Json::array({NumberJson(value.At(n)), NumberJson(value.At(n, /*imaginary=*/true))})
            : NumberJson(value.At(n)));
  }
  return elements;
}

Json NonFinite(const Value& value) {
  const Value::NonFinite found = value.FindNonFinite(kMostListed);
  Json first = Json::array();
  for (const int64_t n : found.first) {
    first.push_back({{"index", value.IndexOf(n)}, {"value", debugger::ElementText(value, n)}});
  }
  return {{"count", found.count}, {"first", first}};
}

absl::StatusOr<KeptValue> Find(const Values& values, const Request& request) {
  Values::Query query{.tensor = request.Text("tensor").value_or(""), .run = request.Text("run")};
  HP_ASSIGN_OR_RETURN(query.rank, request.Integer("rank"));
  HP_ASSIGN_OR_RETURN(query.step, request.Integer("step"));
  HP_ASSIGN_OR_RETURN(query.order, request.Integer("order"));
  if (const std::optional<std::string> role = request.Text("role")) {
    query.role = ParseRole(*role);
    if (!query.role) return absl::InvalidArgumentError(fmt::format("{:?} is no role", *role));
  }
  return values.Find(query);
}

absl::StatusOr<Response> AnswerValue(const Values& values, const Request& request) {
  const absl::StatusOr<KeptValue> found = Find(values, request);
  HP_RETURN_IF_ERROR(found.status());
  const KeptValue& kept = *found;
  HP_ASSIGN_OR_RETURN(const Value value, kept.value().Sliced(request.Text("slice").value_or("")));
  const std::string format = request.Text("format").value_or("json");
  if (format == "npy") return Response{"application/octet-stream", debugger::ToNpy(value)};
  Json json = Describe(kept);
  json["slice_shape"] = value.shape();
  if (format == "json") {
    HP_ASSIGN_OR_RETURN(json["elements"], Elements(value));
  } else if (format == "text") {
    json["text"] = debugger::ToText(value);
  } else if (format == "nonfinite") {
    json["nonfinite"] = NonFinite(value);
  } else {
    return absl::InvalidArgumentError("the format is none of json, text, nonfinite and npy");
  }
  return JsonResponse(json);
}

}  // namespace

void AddValueRoutes(debugger::Debugger& debugger, Routes& routes) {
  const Values& values = debugger.values();
  routes.push_back({"GET", "/api/value",
                    [&values](const Request& request) { return AnswerValue(values, request); }});
  routes.push_back({"GET", "/api/values", [&values](const Request&) {
                      Json list = Json::array();
                      for (const KeptValue& kept : values.List(kMostListed))
                        list.push_back(Describe(kept));
                      return JsonResponse(list);
                    }});
}

}  // namespace healthpill::http

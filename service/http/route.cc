#include "service/http/route.h"

#include <fmt/format.h>

#include "absl/strings/numbers.h"

namespace healthpill::http {

std::optional<std::string> Request::Text(const std::string& field) const {
  const auto found = fields.find(field);
  return found != fields.end() ? std::optional(found->second) : std::nullopt;
}

absl::StatusOr<std::optional<int64_t>> Request::Integer(const std::string& field) const {
  const std::optional<std::string> text = Text(field);
  if (!text) return std::nullopt;
  if (int64_t number = 0; absl::SimpleAtoi(*text, &number)) return number;
  return absl::InvalidArgumentError(
      fmt::format("{} is {:?}, which is no whole number", field, *text));
}

Response JsonResponse(const Json& json) { return {"application/json", Dump(json)}; }

}  // namespace healthpill::http

#include "service/debugger/slice.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "kernels/status_macros.h"

namespace healthpill::debugger {
namespace {

absl::StatusOr<Range> ParseRange(const std::string& text, int64_t length) {
  std::vector<std::optional<int64_t>> numbers;
  for (const absl::string_view field : absl::StrSplit(text, ':')) {
    int64_t number = 0;
    const bool is_given = absl::SimpleAtoi(field, &number);
    if ((!is_given && !field.empty()) || text.empty() || numbers.size() == 3) {
      return absl::InvalidArgumentError(
          fmt::format("{:?} is neither an index, nor start:stop:step, nor ...", text));
    }
    numbers.push_back(is_given ? std::optional(number) : std::nullopt);
  }
  const auto from_start = [&](int64_t index) { return index < 0 ? index + length : index; };
  if (numbers.size() == 1) {
    const int64_t index = from_start(*numbers[0]);
    if (index >= 0 && index < length) return Range{index, 1, 1, true};
    return absl::InvalidArgumentError(
        fmt::format("the index {} is outside an axis of {}", text, length));
  }

  numbers.resize(3);
  const int64_t step = std::max(numbers[2].value_or(1), -std::numeric_limits<int64_t>::max());
  if (step == 0) return absl::InvalidArgumentError("a slice's step cannot be 0");
  // Backwards, -1 stands for before the first.
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = length + lowest;
  const auto bound = [&](std::optional<int64_t> given, int64_t otherwise) {
    return given ? std::clamp(from_start(*given), lowest, highest) : otherwise;
  };
  const int64_t first = bound(numbers[0], step > 0 ? lowest : highest);
  const int64_t end = bound(numbers[1], step > 0 ? highest : lowest);
  const int64_t span = step > 0 ? end - first : first - end;
  return Range{first, span > 0 ? (span - 1) / std::abs(step) + 1 : 0, step};
}

}  // namespace

absl::StatusOr<std::vector<Range>> ParseSlice(const std::string& text, const Shape& shape) {
  if (text.size() > kMaxExpressionBytes) {
    return absl::InvalidArgumentError(fmt::format("a slice has {} bytes, over the limit of {}",
                                                  text.size(), kMaxExpressionBytes));
  }
  std::string inner(absl::StripAsciiWhitespace(text));
  if (inner.starts_with('[') && inner.ends_with(']')) inner = inner.substr(1, inner.size() - 2);
  std::vector<std::string> parts = absl::StrSplit(inner, ',');
  for (std::string& part : parts) {
    absl::StripAsciiWhitespace(&part);
    // Spaces may stand around a colon, but not within a number.
    std::vector<std::string> fields = absl::StrSplit(part, ':');
    for (std::string& field : fields) absl::StripAsciiWhitespace(&field);
    part = fmt::to_string(fmt::join(fields, ":"));
  }
  if (parts.back().empty()) parts.pop_back();

  auto ellipsis = std::ranges::find(parts, "...");
  if (ellipsis != parts.end()) ellipsis = parts.erase(ellipsis);
  if (parts.size() > shape.size()) {
    return absl::InvalidArgumentError(
        fmt::format("{:?} has too many indices for the shape [{}]", text, fmt::join(shape, ",")));
  }
  parts.insert(ellipsis, shape.size() - parts.size(), ":");
  std::vector<Range> ranges;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    HP_ASSIGN_OR_RETURN(ranges.emplace_back(), ParseRange(parts[axis], shape[axis]));
  }
  return ranges;
}

}  // namespace healthpill::debugger

#include "service/store/record.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <random>

namespace healthpill {
namespace {

// In the order of the enum.
constexpr auto kRoleNames = std::to_array<std::string_view>(
    {"activation", "gradient", "local_gradient", "weight", "optimizer", "other"});

}  // namespace

std::string UniqueRunName(std::string_view stem) {
  return fmt::format("{}-{:%Y%m%d-%H%M%S}-{:06x}", stem, fmt::localtime(std::time(nullptr)),
                     std::random_device()() & 0xFFFFFF);
}

std::string_view Name(Role role) { return kRoleNames[static_cast<size_t>(role)]; }

std::optional<Role> ParseRole(std::string_view name) {
  const auto* found = std::find(kRoleNames.begin(), kRoleNames.end(), name);
  if (found == kRoleNames.end()) return std::nullopt;
  return static_cast<Role>(found - kRoleNames.begin());
}

absl::StatusOr<uint64_t> BytesIn(const Shape& shape, DType dtype) {
  const auto refusal = [&](std::string_view fault) {
    return absl::InvalidArgumentError(
        fmt::format("its shape [{}] {}", fmt::join(shape, ","), fault));
  };
  if (shape.size() > kMaxDimensions) {
    return absl::InvalidArgumentError(
        fmt::format("it has more than {} dimensions", kMaxDimensions));
  }
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    return refusal("has a negative dimension");
  }
  if (!IsNumeric(dtype) || std::ranges::count(shape, 0) > 0) return 0;
  auto bytes = static_cast<int64_t>(ElementBytes(dtype));
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return refusal("is too large");
  }
  return bytes;
}

Kinds NonFiniteKinds(const Summary& summary) {
  if (const auto* pill = std::get_if<Pill>(&summary)) {
    return (pill->nan > 0 ? kNan : 0) | (pill->neg_inf > 0 ? kNegInf : 0) |
           (pill->pos_inf > 0 ? kPosInf : 0);
  }
  const auto* count = std::get_if<NanCount>(&summary);
  return count != nullptr && count->nan > 0 ? kNan : 0;
}

double Magnitude(const Summary& summary) {
  const auto* pill = std::get_if<Pill>(&summary);
  if (pill == nullptr) return 0;
  // A client's pill may have finite extremes whatever its counts, or the other way round.
  const double magnitude = std::max(-pill->min, pill->max);
  return std::isfinite(magnitude) && magnitude > 0 ? magnitude : 0;
}

}  // namespace healthpill

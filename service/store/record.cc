#include "service/store/record.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace healthpill {
namespace {

// In the order of the enum.
constexpr auto kRoleNames = std::to_array<std::string_view>(
    {"activation", "gradient", "local_gradient", "weight", "optimizer", "other"});

}  // namespace

std::string_view Name(Role role) { return kRoleNames[static_cast<size_t>(role)]; }

std::optional<Role> ParseRole(std::string_view name) {
  const auto* found = std::find(kRoleNames.begin(), kRoleNames.end(), name);
  if (found == kRoleNames.end()) return std::nullopt;
  return static_cast<Role>(found - kRoleNames.begin());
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

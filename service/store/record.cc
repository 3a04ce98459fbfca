#include "service/store/record.h"

#include <algorithm>
#include <array>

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

bool HasNonFinite(const Summary& summary) {
  if (const auto* pill = std::get_if<Pill>(&summary)) return pill->nonfinite() > 0;
  const auto* count = std::get_if<NanCount>(&summary);
  return count != nullptr && count->nan > 0;
}

}  // namespace healthpill

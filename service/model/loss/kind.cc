#include "service/model/loss/kind.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace healthpill {

LossKind LossKindOf(std::string_view name) {
  const std::string lower = absl::AsciiStrToLower(absl::string_view(name.data(), name.size()));
  if (!absl::StrContains(lower, "loss") || absl::StrContains(lower, "lossscale")) {
    return LossKind::kNone;
  }
  if (lower == "loss") return LossKind::kPlain;
  LossKind kind = LossKind::kTotal;
  for (const absl::string_view word : absl::StrSplit(lower, absl::ByAnyChar("/_.:- "))) {
    const auto is_any = [&](auto... words) { return ((word == words) || ...); };
    if (word == "best" || absl::StartsWith(word, "scale")) return LossKind::kNone;
    if (is_any("val", "valid", "validation", "eval", "test", "dev")) {
      kind = LossKind::kValidation;
    } else if (!is_any("loss", "total", "mean", "train", "training", "metrics", "0")) {
      kind = std::min(kind, LossKind::kTerm);
    }
  }
  return kind;
}

}  // namespace healthpill

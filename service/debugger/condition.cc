#include "service/debugger/condition.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "kernels/status_macros.h"

namespace healthpill::debugger {
namespace {

Kinds KindsNamed(const std::string& word) {
  if (word == "nan") return kNan;
  if (word == "inf") return kNegInf | kPosInf;
  return word == "nonfinite" || word == "non-finite" ? kNan | kNegInf | kPosInf : 0;
}

auto MeasureNamed(const std::string& word) -> double (*)(const Pill&) {
  if (word == "min") return [](const Pill& pill) { return pill.min; };
  if (word == "max") return [](const Pill& pill) { return pill.max; };
  if (word == "mean") return [](const Pill& pill) { return pill.mean; };
  if (word == "deviation" || word == "std") {
    return [](const Pill& pill) { return std::sqrt(pill.variance); };
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<Condition> Condition::Parse(const std::string& text) {
  static const LazyRE2 kForm = {R"((?is)([a-z-]+)(?:\s*([<>]=?)\s*(\S+))?(?:\s+in\s+(.+))?)"};
  if (text.size() > kMaxExpressionBytes) {
    return absl::InvalidArgumentError(fmt::format("a condition has {} bytes, over the limit of {}",
                                                  text.size(), kMaxExpressionBytes));
  }
  Condition condition;
  condition.text_ = std::string(absl::StripAsciiWhitespace(text));
  std::string word;
  std::string comparison;
  std::string bound;
  std::string tensors;
  RE2::FullMatch(condition.text_, *kForm, &word, &comparison, &bound, &tensors);
  absl::AsciiStrToLower(&word);
  if (comparison.empty()) {
    condition.kinds_ = KindsNamed(word);
  } else if (absl::SimpleAtod(bound, &condition.bound_) && !std::isnan(condition.bound_)) {
    condition.measure_ = MeasureNamed(word);
    condition.above_ = comparison[0] == '>';
    condition.or_equal_ = comparison.ends_with('=');
  }
  if (condition.kinds_ == 0 && condition.measure_ == nullptr) {
    return absl::InvalidArgumentError(fmt::format(
        "{:?} is no condition; give nan, inf, nonfinite, or a bound on min, max, mean or deviation "
        "such as 'max > 1e4', and then perhaps 'in REGEX'",
        text));
  }
  if (!tensors.empty()) {
    HP_ASSIGN_OR_RETURN(condition.tensors_, NamePattern::Parse(tensors));
  }
  return condition;
}

bool Condition::IsMetBy(const Record& record) const {
  if (!tensors_.Matches(record.tensor)) return false;
  if (kinds_ != 0) return (NonFiniteKinds(record.summary) & kinds_) != 0;
  const auto* pill = std::get_if<Pill>(&record.summary);
  if (pill == nullptr || pill->finite() == 0) return false;
  const double value = measure_(*pill);
  if (value == bound_) return or_equal_;
  return above_ ? value > bound_ : value < bound_;  // NaN is neither.
}

}  // namespace healthpill::debugger

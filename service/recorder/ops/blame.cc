#include "service/recorder/ops/blame.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

namespace healthpill::recorder {
namespace {

constexpr size_t kMostCandidates = 16;
constexpr size_t kMostVerdicts = size_t{1} << 18;

// As Python writes a float.
std::string NameOfNumber(const Pill& pill) {
  if (pill.nan > 0) return "the number nan";
  if (pill.nonfinite() > 0) return pill.neg_inf > 0 ? "the number -inf" : "the number inf";
  const bool is_whole = pill.max == std::floor(pill.max) && std::abs(pill.max) < 1e16;
  return fmt::format("the number {}{}", pill.max, is_whole ? ".0" : "");
}

std::vector<int64_t> RowsOf(const Operand& operand) {
  const BadRows rows = operand.reading ? operand.reading->AwaitRows() : BadRows{};
  return {rows.indices.begin(), rows.indices.begin() + rows.count};
}

}  // namespace

Result Result::OfNumber(double number) {
  return {{.kind = Input::Kind::kConstant},
          std::nullopt,
          std::make_shared<Reading>(Reading::OfNumber(number))};
}

Operand Result::AsOperand() const {
  Operand operand{.kind = kind};
  if (reading != nullptr) operand.reading = *reading;
  if (name != nullptr) {
    operand.name = *name;
  } else if (kind == Input::Kind::kConstant) {
    operand.name = NameOfNumber(*reading->known());
  } else {
    operand.name =
        function != nullptr ? "the result of " + function->name : "a tensor from outside";
  }
  return operand;
}

std::vector<SourceLine> FramesOf(const Computation& computation) {
  std::vector<SourceLine> frames;
  for (const Site* site : {computation.site, computation.caller}) {
    if (site != nullptr && !site->line.file.empty()) frames.push_back(site->line);
  }
  return frames;
}

struct Blame::Case {
  const Result& result;
  Verdict& verdict;
  std::vector<Verdict> operands;

  static Verdict Unjudged(const Result& result) {
    Verdict verdict{.number = result.function != nullptr ? result.number : 0,
                    .operand = result.AsOperand()};
    const std::optional<Pill> pill = result.reading ? result.reading->Await() : std::nullopt;
    if (!pill) {
      verdict.operand.reading.reset();
      if (result.source == Result::Source::kRecordedBefore) verdict.state = State::kFinite;
      return verdict;
    }
    verdict.kinds = KindsIn(*pill);
    const bool is_mask = verdict.kinds == kNegInf || result.kind == Input::Kind::kConstant;
    verdict.state = verdict.kinds == 0 ? State::kFinite : (is_mask ? State::kMask : State::kBad);
    if (verdict.kinds != 0 && result.source != Result::Source::kUnknown) {
      verdict.state = State::kRecorded;
    }
    return verdict;
  }

  void Decide() {
    if (result.ignored_label && operands.size() > 1) NoteLabels(*result.ignored_label);
    if (verdict.state == State::kFinite) return;
    if (!verdict.kinds) {
      DecideUnread();
    } else if (const Verdict* spoiler = FirstSpoiler()) {
      Inherit(*spoiler);
    } else if ((GivenByProgram() & kNan) != 0) {
      Convict(State::kBad, verdict);
    } else if (Any(State::kUnknown)) {
      if (std::optional<Candidates> candidates = FindCandidates()) {
        verdict.cause = std::make_shared<Cause>(
            Cause{.rows = RowsOf(verdict.operand), .candidates = *std::move(candidates)});
      }
    } else {
      DecideByMasks();
    }
    verdict.reaches_gradients |= result.Is(op::kCarries) && result.has_gradient;
  }

 private:
  bool Any(State state) const { return std::ranges::count(operands, state, &Verdict::state) > 0; }

  Kinds GivenByProgram() const {
    Kinds given = 0;
    for (const Verdict& each : operands) {
      if (each.state == State::kMask) given |= each.kinds.value_or(0);
    }
    return given;
  }

  // An Inf can turn into a NaN, but no NaN into an Inf. A NaN comes from the first operand with
  // one.
  const Verdict* FirstSpoiler() const {
    const bool has_nan = (verdict.kinds.value_or(kNan) & kNan) != 0;
    const auto precedence = [&](const Verdict& each) {
      return std::pair(!has_nan || (each.kinds.value_or(0) & kNan) == 0, each.number);
    };
    const Verdict* first = nullptr;
    for (const Verdict& each : operands) {
      if (!each.is_spoiled() || (!has_nan && each.kinds == kNan)) continue;
      if (first == nullptr || precedence(each) < precedence(*first)) first = &each;
    }
    return first;
  }

  void Inherit(const Verdict& spoiler) {
    verdict.state = spoiler.state;
    verdict.cause = spoiler.cause;
    verdict.reaches_gradients = spoiler.reaches_gradients;
    const Input::Kind kind = spoiler.operand.kind;
    const bool is_from_outside = kind == Input::Kind::kData || kind == Input::Kind::kBuffer;
    if (!is_from_outside || spoiler.state == State::kRecorded) return;
    if (!result.Is(op::kMoves)) {
      Convict(State::kBad, spoiler);
      return;
    }
    verdict.operand.kind = kind;
    if (result.name == nullptr && kind == Input::Kind::kBuffer) {
      verdict.operand.name = spoiler.operand.name;
    }
  }

  // What was overwritten or freed is known only where the op leaves no doubt.
  void DecideUnread() {
    const Verdict* spoiler = FirstSpoiler();
    const bool is_move = result.Is(op::kMoves);
    const bool passes_nan = spoiler != nullptr && (spoiler->kinds.value_or(kNan) & kNan) != 0 &&
                            !result.Is(op::kHides | op::kDrops);
    if (spoiler != nullptr && (is_move || passes_nan)) {
      Inherit(*spoiler);
    } else if (is_move && (GivenByProgram() & kNan) != 0) {
      verdict.state = State::kBad;
    } else if (is_move && !Any(State::kUnknown) && !Any(State::kMask)) {
      verdict.state = State::kFinite;
    } else if (spoiler == nullptr) {
      verdict.candidates = FindCandidates();
    }
  }

  std::optional<Candidates> FindCandidates() const {
    Candidates candidates;
    const auto add = [&](const Candidates::value_type& candidate) {
      const bool is_listed = std::ranges::any_of(candidates, [&](const auto& each) {
        return each.first == candidate.first && each.second.file == candidate.second.file &&
               each.second.line == candidate.second.line;
      });
      if (!is_listed) candidates.push_back(candidate);
    };
    for (const Verdict& each : operands) {
      if (each.state != State::kUnknown) continue;
      if (!each.candidates) return std::nullopt;
      std::ranges::for_each(*each.candidates, add);
    }
    if (!result.Is(op::kMoves)) {
      add({result.function->name, result.site != nullptr ? result.site->line : SourceLine()});
    }
    if (candidates.empty() || candidates.size() > kMostCandidates) return std::nullopt;
    return candidates;
  }

  void DecideByMasks() {
    const Kinds given = GivenByProgram();
    const bool is_given = (*verdict.kinds & ~given) == 0;
    const auto mask = std::ranges::find_if(operands, [](const Verdict& each) {
      return each.state == State::kMask && each.cause != nullptr;
    });
    if (is_given && mask != operands.end()) {
      verdict.state = State::kMask;
      verdict.cause = mask->cause;
      return;
    }
    const bool is_flipped = given != 0 && result.Is(op::kFlipsSign) && (*verdict.kinds & kNan) == 0;
    Convict(is_given || is_flipped ? State::kMask : State::kBad, verdict);
  }

  void NoteLabels(int64_t ignored_label) {
    verdict.labels = {{"labels", operands[1].operand.reading, Input::Kind::kLabels},
                      {"ignore_index", Reading::OfNumber(static_cast<double>(ignored_label)),
                       Input::Kind::kIgnoredLabel}};
  }

  // `first_bad` gives the rows.
  void Convict(State state, const Verdict& first_bad) {
    Cause cause{.op = result.function->name,
                .output = verdict.operand.reading,
                .frames = FramesOf(result),
                .rows = RowsOf(first_bad.operand)};
    for (const Verdict& each : operands) cause.operands.push_back(each.operand);
    if (!verdict.labels.empty()) {
      cause.operands.insert(cause.operands.erase(cause.operands.begin() + 1),
                            verdict.labels.begin(), verdict.labels.end());
    } else if (!operands.empty()) {
      // A loss may be summed over no labels, and then divided by their number.
      std::ranges::copy(operands[0].labels, std::back_inserter(cause.operands));
    }
    verdict.state = state;
    verdict.cause = std::make_shared<Cause>(std::move(cause));
  }
};

Blame::Verdict& Blame::Judge(const OpGraph& graph, size_t result) {
  if (verdicts_.size() > kMostVerdicts) verdicts_.clear();
  const auto is_judged = [&](const Result& each) {
    const auto known = verdicts_.find(each.number);
    return known != verdicts_.end() && known->second.state != State::kUnknown;
  };
  std::vector<bool> is_due(result + 1);
  is_due[result] = true;
  for (size_t i = result + 1; i-- > 0;) {
    is_due[i] = is_due[i] && !is_judged(graph[i]);
    if (!is_due[i] || !graph[i].operands) continue;
    for (const uint32_t operand : *graph[i].operands) is_due[operand] = true;
  }
  for (size_t i = 0; i <= result; ++i) {
    const Result& each = graph[i];
    if (!is_due[i] || each.kind == Input::Kind::kConstant) continue;
    Case judged{each, verdicts_[each.number] = Case::Unjudged(each)};
    if (each.function == nullptr || !each.operands) continue;
    for (const uint32_t index : *each.operands) {
      const Result& operand = graph[index];
      judged.operands.push_back(operand.kind == Input::Kind::kConstant
                                    ? Case::Unjudged(operand)
                                    : verdicts_.at(operand.number));
    }
    judged.Decide();
  }
  return verdicts_[graph[result].number];
}

std::optional<Cause> Blame::CauseOf(const OpGraph& graph, size_t result, bool is_recorded,
                                    bool is_loss) {
  const std::scoped_lock lock(mutex_);
  Verdict& verdict = Judge(graph, result);
  if (verdict.state == State::kMask && is_loss && verdict.cause) return *verdict.cause;
  if (verdict.state != State::kBad) return std::nullopt;
  if (is_recorded) verdict.state = State::kRecorded;
  return verdict.cause ? *verdict.cause : Cause{.rows = RowsOf(verdict.operand)};
}

std::optional<Cause> Blame::CauseThatReachesGradients(const OpGraph& graph, size_t result) {
  const std::scoped_lock lock(mutex_);
  const Verdict& verdict = Judge(graph, result);
  if (verdict.state != State::kBad || !verdict.reaches_gradients || !verdict.cause) {
    return std::nullopt;
  }
  return *verdict.cause;
}

}  // namespace healthpill::recorder

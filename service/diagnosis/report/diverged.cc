#include "service/diagnosis/report/diverged.h"

#include <fmt/format.h>

#include <algorithm>

#include "service/diagnosis/report/phrases.h"
#include "service/text/text.h"

namespace healthpill::diagnosis {
namespace {

Line FirstMoverLine(const Origin& origin, const DivergedLoss& loss) {
  const bool is_loss = origin.record.tensor == loss.finding.tensor;
  return Subject(origin.record, origin.attempt.rank) +
         Line{is_loss                  ? " rose, and no watched tensor moved before it"
              : loss.movers.are_sudden ? " moved first"
                                       : " grew most, and nothing moved suddenly"};
}

Lines MoverLines(const DivergedLoss& loss) {
  Lines lines;
  for (const Mover& mover : MoversToShow(loss)) {
    const bool is_scalar = std::get<Pill>(mover.first.summary).count == 1;
    lines.push_back(Line{Sparkline(mover.run_up) + "  "} + Subject(mover.first, loss.rank) +
                    Line{fmt::format(": {}{} to {}, {} step {}", is_scalar ? "" : "RMS ",
                                     Number(mover.before), Number(mover.after),
                                     loss.movers.are_sudden ? "from" : "by", mover.first.step)});
  }
  return lines;
}

Lines LearningRateLines(const RunUp& rates) {
  if (rates.empty()) return {};
  const auto at = [](const Record& record) {
    return fmt::format("{} at step {}", Number(Magnitude(record.summary)), record.step);
  };
  const bool is_constant =
      std::ranges::all_of(rates, [&](const Record& each) { return IsUnchanged(each, rates[0]); });
  if (is_constant) return {{fmt::format("{}, unchanged", Number(Magnitude(rates[0].summary)))}};
  return {{at(rates.front()) + ", " + at(rates.back())}};
}

}  // namespace

std::vector<Mover> MoversToShow(const DivergedLoss& loss) {
  std::vector<Mover> shown;
  for (const Mover& mover : loss.movers.list) {
    const bool is_loss = mover.first.tensor == loss.finding.tensor;
    const auto is_same = [&](const Mover& each) { return each.first.tensor == mover.first.tensor; };
    // Where a slow rise begins, the loss is no higher than its noise.
    if (is_loss && mover.after <= mover.before && !shown.empty()) break;
    if ((is_loss || shown.size() < kMostListed) && std::ranges::none_of(shown, is_same))
      shown.push_back(mover);
    if (is_loss) break;
  }
  return shown;
}

void AddDivergence(const Origin& origin, const DivergedLoss& loss, Report& report) {
  const Warning& finding = loss.finding;
  report.Add("origin", "Origin", {FirstMoverLine(origin, loss)});
  if (!origin.why.empty()) report.Add("why", "Why", {{origin.why}});
  if (!origin.remedy.empty()) report.Add("remedy", "Remedy", {{origin.remedy}});
  if (origin.source) report.Add("source", "Source", SourceLines(*origin.source));
  report.Add("loss", "Rise",
             {{fmt::format("from step {}, ", finding.first_step),
               Linked({.step = finding.first_step, .tensor = finding.tensor, .role = finding.role},
                      finding.rank),
               " " + finding.evidence + ", and has not come back"}});
  report.Add("run_up", "Run-up", MoverLines(loss));
  report.Add("learning_rate", "Rate", LearningRateLines(loss.movers.learning_rate));
  if (loss.last_well_step) {
    report.Add("last_well", "Last well",
               {{fmt::format("step {}: resume from a checkpoint that was saved before it",
                             *loss.last_well_step)}});
  }
}

}  // namespace healthpill::diagnosis

// What a rank's file keeps by default, through a triage and an outbox as in a recorder.
#include "service/recorder/retention.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "service/recorder/outbox.h"
#include "service/recorder/triage.h"
#include "tests/service/recorder/rows.h"

namespace healthpill::recorder {
namespace {

using testing::ElementsAre;
using testing::IsSupersetOf;

std::vector<int64_t> Steps(int64_t first, int64_t last) {
  std::vector<int64_t> numbers;
  while (first <= last) numbers.push_back(first++);
  return numbers;
}

// Drives a Retention alone, with steps that all have the same rows.
struct Chooser {
  explicit Chooser(size_t rows) : rows(rows, RowOf("x", {1.0})) {}

  void Train(int64_t until, Alarm alarm = Alarm::kNone) {
    for (; next_step < until; ++next_step) {
      std::shared_ptr<Part> part = PartOf(next_step, {});
      if (recent.size() > Retention::kLongestRunUp) {  // Its rows serve again.
        part->rows = std::move(recent.front()->rows);
        recent.pop_front();
      } else {
        part->rows = rows;
      }
      recent.push_back(part);
      for (const std::shared_ptr<Part>& chosen : retention.Choose(recent, alarm)) {
        chosen->is_released = true;
        kept.insert(chosen->step);
      }
    }
  }

  const std::vector<Row> rows;
  Retention retention;
  Retention::Recent recent;
  std::set<int64_t> kept;
  int64_t next_step = 0;
};

TEST(RetentionTest, EachDoublingOfARunAddsAsManySamples) {
  Chooser run(1600);
  run.Train(1 << 14);
  EXPECT_THAT(run.kept, IsSupersetOf(Steps(0, 64)));
  const size_t before = run.kept.size();
  run.Train(1 << 17);
  EXPECT_EQ(run.kept.size() - before, 3 * 32);
  EXPECT_TRUE(std::all_of(run.kept.upper_bound(100), run.kept.end(),
                          [](int64_t step) { return step % 64 == 0; }));
}

TEST(RetentionTest, LargerStepsHaveFewerSamplesAmongTheSameOnes) {
  Chooser small(1600);
  Chooser large(7000);
  small.Train(1 << 15);
  large.Train(1 << 15);
  EXPECT_THAT(small.kept, IsSupersetOf(large.kept));
  EXPECT_LT(3 * large.kept.size(), small.kept.size());
}

TEST(RetentionTest, EndlessAlarmsAreRationedAndAFailureStillGetsItsRunUp) {
  Chooser run(1600);
  run.Train(20'000, Alarm::kMinor);
  run.Train(40'000, Alarm::kLossSpike);
  EXPECT_LT(run.kept.size(), 700);
  run.Train(40'100);
  run.Train(40'101, Alarm::kFailure);
  run.Train(40'200);
  EXPECT_THAT(run.kept, IsSupersetOf(Steps(40'100 - 48, 40'100 + 16)));
}

TEST(RetentionTest, AFailureAlwaysGetsTheStepsOnWhichItsVerdictRests) {
  Chooser run(1600);
  run.Train(1000, Alarm::kFailure);
  run.Train(1100);
  run.Train(1101, Alarm::kFailure);
  run.Train(1110);
  EXPECT_THAT(std::set(run.kept.lower_bound(1090), run.kept.end()),
              ElementsAre(1097, 1098, 1099, 1100, 1101));
}

class SummaryTest : public testing::Test {
 protected:
  static constexpr int64_t kLater = 10;  // The first step that is not kept whole.

  SummaryTest() {
    const std::vector<Row> filling(1 << 14, RowOf("count", ReadingOf({1}, "int64")));
    for (int64_t step = 0; step < kLater; ++step) Put(PartOf(step, filling));
  }

  Parts Put(const std::shared_ptr<Part>& part) {
    outbox_.Put(part, triage_.Judge(*part));
    return outbox_.Take(outbox_.size());
  }

  static std::map<std::string, double> MeansIn(const Part& part) {
    std::map<std::string, double> means;
    for (const Row& row : part.rows) means[*row.name] = row.pill()->known().mean;
    return means;
  }

  Triage triage_{/*has_light_steps=*/false, /*makes_summaries=*/true};
  Outbox outbox_{1, 1, /*keeps_summaries=*/true};
};

TEST_F(SummaryTest, ItHasTheMeanLossTheRateTheNormAndWhatWasLogged) {
  Row logged = RowOf("entropy", {1, 2, 6});
  logged.is_logged = true;
  EXPECT_THAT(Put(PartOf(kLater, {RowOf("h", {1, 2}), RowOf("loss", {1.0})}, Outcome::kPending)),
              testing::IsEmpty());
  const Parts sent =
      Put(PartOf(kLater, {RowOf("loss", {2.0}), logged, RowOf("w", {3, 4}, Role::kGradient),
                          RowOf("learning_rate", {0.5}, Role::kOther)}));
  ASSERT_EQ(sent.size(), 1);
  EXPECT_EQ(MeansIn(*sent[0]),
            (std::map<std::string, double>{{"entropy", 3}, {"learning_rate", 0.5}, {"loss", 1.5}}));
  EXPECT_DOUBLE_EQ(sent[0]->summary.value().gradient_norm, 5);
  EXPECT_EQ(sent[0]->outcome, Outcome::kApplied);
}

TEST_F(SummaryTest, ABadLossIsNotAveragedAwayEvenIfItIsNoNews) {
  Put(PartOf(kLater, {RowOf("loss", {kNotANumber})}));
  for (int64_t step = kLater + 1; step < 40; ++step) Put(PartOf(step, {RowOf("loss", {1.0})}));
  const Parts sent =
      Put(PartOf(40, {RowOf("loss", {1.0}), RowOf("loss", {kNotANumber}), RowOf("loss", {1.0})}));
  ASSERT_TRUE(sent.at(0)->summary);
  EXPECT_EQ(sent[0]->rows.at(0).pill()->known().nan, 1);
}

TEST_F(SummaryTest, AStallSendsItsLastRowsOnceAndTheEndItsLastSteps) {
  for (int64_t step = kLater; step < 30; ++step) Put(PartOf(step, {RowOf("x", {1.0})}));
  Put(PartOf(30, {RowOf("last", {1.0})}, Outcome::kPending));
  outbox_.NoteStall();
  outbox_.NoteStall();
  const Parts stalled = outbox_.Take(outbox_.size());
  ASSERT_EQ(stalled.size(), 1);
  EXPECT_FALSE(stalled[0]->ends_step());
  EXPECT_TRUE(MeansIn(*stalled[0]).contains("last"));

  outbox_.NoteEnd();
  std::vector<int64_t> whole;
  for (const auto& part : outbox_.Take(outbox_.size())) whole.push_back(part->step);
  EXPECT_EQ(whole, Steps(22, 30));
}

TEST_F(SummaryTest, ASampleKeepsOnlyTheStartOfALongEvaluation) {
  const std::vector<Row> evaluation(4096, RowOf("eval:x", {1, 2}));
  size_t sent = 0;
  for (int i = 0; i < 10; ++i) sent += Put(PartOf(64, evaluation, Outcome::kPending)).size();
  EXPECT_EQ(sent, 1);
  EXPECT_FALSE(Put(PartOf(64, {RowOf("x", {1.0})})).at(0)->summary);
}

}  // namespace
}  // namespace healthpill::recorder

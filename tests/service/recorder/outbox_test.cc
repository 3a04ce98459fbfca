#include "service/recorder/outbox.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "service/recorder/triage.h"
#include "tests/service/recorder/rows.h"

namespace healthpill::recorder {
namespace {

using testing::ElementsAre;

constexpr size_t kRoomFor100 = size_t{100} * 17;

std::vector<int64_t> Range(int64_t first, int64_t end) {
  std::vector<int64_t> numbers(end - first);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

// An outbox behind a triage, as in a recorder.
struct JudgedOutbox {
  explicit JudgedOutbox(int64_t every, int64_t send_every, size_t capacity = kMostWaitingRows)
      : outbox(every, send_every, /*keeps_summaries=*/false, capacity) {}

  void Put(const std::shared_ptr<Part>& part) { outbox.Put(part, triage.Judge(*part)); }

  JudgedOutbox& Train(int steps, const Reading& reading, Role role = Role::kActivation) {
    for (int i = 0; i < steps; ++i) Put(PartOf(next_step++, {RowOf("x", reading, role)}));
    return *this;
  }

  std::vector<int64_t> Sent() {
    std::vector<int64_t> steps;
    for (const auto& part : outbox.Take(outbox.size())) steps.push_back(part->step);
    return steps;
  }

  Outbox outbox;
  Triage triage{/*has_light_steps=*/false};
  int64_t next_step = 0;
};

TEST(OutboxTest, OnlyEachNthHealthyStepIsSent) {
  EXPECT_THAT(JudgedOutbox(1, 100).Train(250, ReadingOf({1})).Sent(), ElementsAre(0, 100, 200));
}

TEST(OutboxTest, SendEveryCountsTheStepsThatAreWatched) {
  JudgedOutbox box(5, 3);
  for (int step = 0; step < 40; step += 5) box.Put(PartOf(step, {RowOf("x", {1.0})}));
  EXPECT_THAT(box.Sent(), ElementsAre(0, 15, 30));
}

TEST(OutboxTest, AnAlarmReleasesTheRunUpOnce) {
  for (const double alarming : {kNotANumber, -kInfinity, 1e4}) {
    std::vector<int64_t> expected = Range(103 - kRunUpSteps, 104);
    expected.push_back(0);
    JudgedOutbox box(1, 100);
    box.Train(103, ReadingOf({1})).Train(20, ReadingOf({alarming}));
    EXPECT_THAT(box.Sent(), testing::UnorderedElementsAreArray(expected)) << alarming;
  }
}

TEST(OutboxTest, AMaskIsAnAlarmOnlyTheFirstTime) {
  EXPECT_THAT(JudgedOutbox(1, 20).Train(50, ReadingOf({-kInfinity, 1})).Sent(),
              ElementsAre(0, 20, 40));
}

TEST(OutboxTest, BadGradientsNeverBecomeUsual) {
  EXPECT_EQ(JudgedOutbox(1, 100).Train(5, ReadingOf({kInfinity}), Role::kGradient).Sent(),
            Range(0, 5));
}

TEST(OutboxTest, AFullQueueDropsTheOldestHealthyStepsAndCountsThem) {
  JudgedOutbox box(1, 1, kRoomFor100);
  box.Train(500, ReadingOf({1})).Train(500, ReadingOf({kNotANumber}));
  EXPECT_LE(box.outbox.size(), kRoomFor100);
  const std::vector<int64_t> steps = box.Sent();
  ASSERT_EQ(steps.size(), 100);
  EXPECT_TRUE(std::ranges::includes(steps, Range(500 - kRunUpSteps, 501)));
  EXPECT_EQ(steps.front(), 500 - kRunUpSteps);
  EXPECT_EQ(steps.back(), 999);
  EXPECT_EQ(box.outbox.drops().steps, 900);
  EXPECT_EQ(box.outbox.drops().records, 900);
}

TEST(OutboxTest, OfEndlessBadStepsTheFirstAreKept) {
  JudgedOutbox box(1, 1, kRoomFor100);
  EXPECT_EQ(box.Train(1000, ReadingOf({kInfinity}), Role::kGradient).Sent(), Range(0, 100));
}

TEST(OutboxTest, TheFirstBadStepIsKeptWholeEvenIfItAloneIsTooLarge) {
  JudgedOutbox box(1, 1, 40);
  for (const double value : {1.0, kNotANumber, 1.0, 1.0}) {
    box.Put(PartOf(0, {RowOf("x", {value})}, Outcome::kPending));
  }
  EXPECT_THAT(box.Sent(), ElementsAre(0, 0, 0, 0));
}

TEST(OutboxTest, AFiniteMaskAndAJumpingCounterAreNoSpikesAsForTheServer) {
  EXPECT_THAT(
      JudgedOutbox(1, 100).Train(5, ReadingOf({1, 0})).Train(1, ReadingOf({1, -1e9})).Sent(),
      ElementsAre(0));
  JudgedOutbox counter(1, 100);
  counter.Train(5, ReadingOf({1}, "int64")).Train(1, ReadingOf({1e6}, "int64"));
  EXPECT_THAT(counter.Sent(), ElementsAre(0));
}

}  // namespace
}  // namespace healthpill::recorder

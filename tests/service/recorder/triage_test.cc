#include "service/recorder/triage.h"

#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "tests/service/recorder/rows.h"

namespace healthpill::recorder {
namespace {

// The steps with a first suspicion, of a run that must raise no alarm.
std::vector<int> Suspicions(int steps, const std::function<std::vector<Row>(int)>& rows_of) {
  Triage triage(/*has_light_steps=*/true);
  std::vector<int> found;
  for (int step = 0; step < steps; ++step) {
    const Verdict verdict = triage.Judge(*PartOf(step, rows_of(step)));
    EXPECT_EQ(verdict.urgency, Urgency::kHealthy) << step;
    if (verdict.has_first_suspicion) found.push_back(step);
  }
  return found;
}

// The same for one tensor, which changes in step 10.
std::vector<int> Suspicions(Role role, const Reading& before, const Reading& after) {
  return Suspicions(
      30, [&](int step) { return std::vector{RowOf("x", step < 10 ? before : after, role)}; });
}

const std::vector<int> kInStep10 = {10};
const std::vector<int> kNever;

TEST(SuspicionTest, AnActivationThatTurnsConstantRaisesOneButAMaskDoesNot) {
  EXPECT_EQ(Suspicions(Role::kActivation, ReadingOf({0, 1, 3}), ReadingOf({0, 0, 0})), kInStep10);
  EXPECT_EQ(Suspicions(Role::kActivation, ReadingOf({0, 1, 1}), ReadingOf({1, 1, 1})), kNever);
  EXPECT_EQ(Suspicions(Role::kActivation, ReadingOf({2, 2, 2}), ReadingOf({2, 2, 2})), kNever);
}

TEST(SuspicionTest, AGradientThatVanishesRaisesOne) {
  EXPECT_EQ(Suspicions(Role::kGradient, ReadingOf({1, 2}), ReadingOf({0, 0})), kInStep10);
  EXPECT_EQ(Suspicions(Role::kGradient, ReadingOf({1, 2}), ReadingOf({1e-12, 0})), kInStep10);
  EXPECT_EQ(Suspicions(Role::kGradient, ReadingOf({0, 0}), ReadingOf({0, 0})), kNever);
}

TEST(SuspicionTest, OnlyAFloat16GradientWithFewBitsLeftRaisesOne) {
  for (const std::string dtype : {"float16", "bfloat16"}) {
    EXPECT_EQ(Suspicions(Role::kGradient, ReadingOf({1e-3}, dtype), ReadingOf({0x3p-24}, dtype)),
              dtype == "float16" ? kInStep10 : kNever);
  }
}

TEST(SuspicionTest, OnlyFloat16NearItsTopRaisesOne) {
  for (const std::string dtype : {"float16", "bfloat16"}) {
    EXPECT_EQ(Suspicions(Role::kWeight, ReadingOf({1, 31e3}, dtype), ReadingOf({1, 60e3}, dtype)),
              dtype == "float16" ? kInStep10 : kNever);
  }
  const Reading masked = ReadingOf({1, 2, -65504}, "float16");
  EXPECT_EQ(Suspicions(Role::kActivation, ReadingOf({1, 2, 4}, "float16"), masked), kNever);
}

TEST(SuspicionTest, ALargeMagnitudeThatDoublesRaisesOneEvenIfItCreeps) {
  EXPECT_EQ(Suspicions(Role::kWeight, ReadingOf({80}), ReadingOf({170})), kInStep10);
  EXPECT_EQ(Suspicions(Role::kWeight, ReadingOf({8}), ReadingOf({90})), kNever);
  const auto growing_by = [](double factor) {
    return [factor](int step) {
      return std::vector{RowOf("x", {200 * std::pow(factor, step)}, Role::kWeight)};
    };
  };
  EXPECT_EQ(Suspicions(20, growing_by(1.1)), (std::vector{8, 16}));
  EXPECT_EQ(Suspicions(20, growing_by(3)), std::vector{1});
}

TEST(SuspicionTest, AWeightThatLosesItsGradientRaisesOne) {
  const auto with_gradient_before = [](int end) {
    return [end](int step) {
      std::vector rows = {RowOf("w", {1, 2}, Role::kWeight)};
      if (step < end) rows.insert(rows.begin(), RowOf("w", {1, 2}, Role::kGradient));
      return rows;
    };
  };
  EXPECT_EQ(Suspicions(30, with_gradient_before(10)), std::vector{12});
  EXPECT_EQ(Suspicions(30, with_gradient_before(0)), kNever);
}

// Returns the steps that raise an alarm. The inner tensors are far larger than the sentinels.
std::vector<int> Alarms(bool has_light_steps, int step_of_spike) {
  Triage triage(has_light_steps);
  std::vector<int> alarms;
  for (int step = 0; step < 600; ++step) {
    const bool is_light = has_light_steps && step >= 64 && step % 64 != 0;
    const double noise = 1 + 0.01 * std::sin(step);
    const double loss = (step == step_of_spike ? 50 : 2) * noise;
    std::vector rows = {RowOf("input", {1, 2, 4, 8}), RowOf("loss", {loss}),
                        RowOf("w", {noise, 0.5}, Role::kGradient),
                        RowOf("w", {noise, 1}, Role::kWeight)};
    if (!is_light) {
      rows.push_back(RowOf("inner", {1, 2, 4}));
      rows.push_back(RowOf("inner", {500, 1, 2}, Role::kGradient));
    }
    const std::shared_ptr<Part> part = PartOf(step, std::move(rows));
    part->is_light = is_light;
    if (triage.Judge(*part).urgency != Urgency::kHealthy) alarms.push_back(step);
  }
  return alarms;
}

TEST(TriageTest, AFullStepAmongLightOnesIsNoSpikeAndHidesNone) {
  EXPECT_EQ(Alarms(/*has_light_steps=*/true, -1), kNever);
  for (const int step_of_spike : {300, 320}) {
    const std::vector<int> alarms = Alarms(/*has_light_steps=*/true, step_of_spike);
    EXPECT_THAT(alarms, testing::Contains(step_of_spike));
    EXPECT_EQ(alarms, Alarms(/*has_light_steps=*/false, step_of_spike));
  }
}

}  // namespace
}  // namespace healthpill::recorder

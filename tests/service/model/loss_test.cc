#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "kernels/reference.h"
#include "service/model/loss/divergence.h"
#include "service/model/loss/spikes.h"

namespace healthpill {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr int kSeeds = 30;

void AddScalar(StepLoss& loss, std::string_view name, double value) {
  loss.AddActivation(name, {}, ReferencePill(DType::kFloat64, std::as_bytes(std::span(&value, 1))));
}

struct Judged {
  std::vector<int64_t> spikes;
  std::optional<Divergence> divergence;  // The last word.
  bool is_exploding = false;
};

// `curve` gives a step's losses from its number and a normal random number.
Judged Judge(int seed, int steps, const std::function<std::vector<double>(int, double)>& curve) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  LossSpikeDetector spikes;
  DivergenceDetector detector;
  Judged judged;
  for (int step = 0; step < steps; ++step) {
    StepLoss loss;
    for (const double value : curve(step, normal(random))) AddScalar(loss, "loss", value);
    if (spikes.Note(loss)) judged.spikes.push_back(step);
    if (const auto divergence = detector.Note(step, loss)) judged.divergence = divergence;
  }
  judged.is_exploding = detector.explosion().has_value();
  return judged;
}

double Learning(int step, double noise) { return 2 + 3 * std::exp(-step / 40.0) + 0.05 * noise; }

TEST(LossTest, WhatHealthyLossesDoIsNeitherASpikeNorADivergence) {
  const std::map<std::string, std::function<std::vector<double>(int, double)>> curves = {
      {"learning", [](int step, double z) { return std::vector{Learning(step, z)}; }},
      {"one example a step", [](int, double z) { return std::vector{z * z}; }},
      {"near zero",
       [](int step, double z) { return std::vector{std::exp(-std::min(step, 200) / 10.0 + z)}; }},
      {"negative", [](int step, double z) { return std::vector{1 - 0.01 * step + 0.3 * z}; }},
      {"a penalty that starts at zero",
       [](int step, double z) { return std::vector{1e-4 * step * std::exp(z / 10)}; }},
      {"a value function's",
       [](int step, double z) { return std::vector{(1 + step / 10.0) * std::exp(z / 2)}; }},
      {"a GAN's", [](int step, double z) {
         const double lead = std::min(step / 30.0, 4.0);
         return std::vector{1.4 / (1 + lead) + 0.02 * z, 0.7 + lead - 0.1 * z};
       }}};
  for (const auto& [name, curve] : curves) {
    for (int seed = 0; seed < kSeeds; ++seed) {
      const Judged judged = Judge(seed, 600, curve);
      EXPECT_FALSE(judged.divergence || judged.is_exploding) << name << ", seed " << seed;
      EXPECT_THAT(judged.spikes, IsEmpty()) << name << ", seed " << seed;
    }
  }
}

TEST(LossTest, AStreakOfWrongExamplesIsNoDivergenceUntilMostWereRight) {
  const auto diverges = [](int seed, double share_wrong) {
    std::mt19937 random(seed);
    std::bernoulli_distribution is_wrong(share_wrong);
    DivergenceDetector detector;
    for (int step = 0; step < 340; ++step) {
      StepLoss loss;
      loss.AddActivation("input", Shape{1, 4}, {.count = 4});
      AddScalar(loss, "loss", step == 0 || step >= 300 || is_wrong(random) ? 16 : 1e-7);
      if (detector.Note(step, loss)) return true;
    }
    return false;
  };
  for (int seed = 0; seed < kSeeds; ++seed) {
    EXPECT_FALSE(diverges(seed, 0.45)) << seed;
    EXPECT_TRUE(diverges(seed, 0.01)) << seed;
  }
}

TEST(LossTest, AHarderTaskIsASpikeAtMost) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Judged judged = Judge(seed, 500, [](int step, double z) {
      return std::vector{(20 * std::exp(-step / 20.0) + (step < 300 ? 0.1 : 1.3)) * (1 + z / 20)};
    });
    EXPECT_FALSE(judged.divergence || judged.is_exploding) << seed;
    EXPECT_THAT(judged.spikes, ElementsAre(300));
  }
}

TEST(LossTest, TheLossOfAModelThatActsMayRiseButNotExplode) {
  const auto diverges = [](int64_t evaluated_batch, double later_loss) {
    DivergenceDetector detector;
    std::optional<Divergence> divergence;
    for (int step = 0; step < 300 && !divergence; ++step) {
      StepLoss loss;
      loss.AddActivation("eval:input", Shape{evaluated_batch, 4},
                         {.count = static_cast<uint64_t>(4 * evaluated_batch)});
      loss.AddActivation("input", Shape{64, 4}, {.count = 256});
      AddScalar(loss, "loss", step < 200 ? Learning(step, 0) : later_loss);
      divergence = detector.Note(step, loss);
    }
    return divergence.has_value();
  };
  EXPECT_TRUE(diverges(64, 9));
  EXPECT_FALSE(diverges(1, 9));
  EXPECT_TRUE(diverges(1, 90));
}

TEST(LossTest, EvaluatingOrSamplingInSmallBatchesMakesNoAgent) {
  const auto is_agent = [](int at_step, int64_t length, bool has_loss) {
    TrainingTraits traits;
    for (int step = 0; step < 100; ++step) {
      StepLoss loss;
      for (int pass = 0; pass < 50 && step == at_step; ++pass) {
        loss.AddActivation("eval:input", Shape{1, length},
                           {.count = static_cast<uint64_t>(length)});
        if (has_loss) AddScalar(loss, "eval:Model:loss", 1);
      }
      loss.AddActivation("input", Shape{32, 8}, {.count = 256});
      traits.Note(loss);
    }
    return traits.is_agent();
  };
  EXPECT_TRUE(is_agent(0, 8, false));
  EXPECT_FALSE(is_agent(50, 8, false));
  EXPECT_FALSE(is_agent(0, 8, true));
  EXPECT_FALSE(is_agent(0, 3, false));
}

TEST(LossTest, ANameIsTakenWordByWord) {
  EXPECT_EQ(LossKindOf("multiscale_loss"), LossKind::kTerm);
  EXPECT_EQ(LossKindOf("val/router_loss"), LossKind::kValidation);
  for (const char* name : {"best_val_loss", "LossScale", "scaled_loss:0", "accuracy"}) {
    EXPECT_EQ(LossKindOf(name), LossKind::kNone) << name;
  }
}

TEST(LossTest, AJumpThatStaysIsDatedAtItsOwnStep) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const int at = 20 + 10 * seed;
    const Judged judged = Judge(seed, at + 25, [&](int step, double z) {
      return std::vector{step < at ? Learning(step, z) : 9 + 0.1 * z};
    });
    ASSERT_TRUE(judged.divergence) << seed;
    EXPECT_EQ(judged.divergence->first_step, at);
    EXPECT_THAT(judged.spikes, ElementsAre(at));
  }
}

TEST(LossTest, ASlowRiseIsDatedLongBeforeTheLossHasDoubled) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Judged judged = Judge(seed, 700, [](int step, double z) {
      return std::vector{Learning(step, z) + 0.01 * std::max(0, step - 300)};
    });
    ASSERT_TRUE(judged.divergence) << seed;
    EXPECT_NEAR(static_cast<double>(judged.divergence->first_step), 305, 20) << seed;
    EXPECT_LT(judged.divergence->found_step, 500);
  }
}

TEST(LossTest, ASpikeThatFadesIsFoundOnceAndALongOneIsADivergenceThatEnds) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Judged fading = Judge(seed, 400, [](int step, double z) {
      return std::vector{Learning(step, z) + (step < 200 ? 0 : 8 * std::exp((200 - step) / 25.0))};
    });
    EXPECT_THAT(fading.spikes, ElementsAre(200));
    EXPECT_FALSE(fading.divergence);
    const Judged lasting = Judge(seed, 400, [](int step, double z) {
      return std::vector{Learning(step, z) + (step >= 200 && step < 260 ? 8 : 0)};
    });
    ASSERT_TRUE(lasting.divergence);
    EXPECT_NEAR(static_cast<double>(lasting.divergence->last_step.value_or(0)), 265, 5);
  }
}

TEST(LossTest, ARunThatEndsFarAboveItsLevelIsExplodingEvenOnItsWayDown) {
  const auto growing = [](int step, double) { return std::vector{std::pow(1e4, step)}; };
  EXPECT_TRUE(Judge(0, 5, growing).is_exploding);
  const auto falling = [](int step, double z) {
    return std::vector{Learning(step, z) * (step < 100 ? 1 : 1e5 * std::pow(0.9, step - 100))};
  };
  EXPECT_TRUE(Judge(0, 140, falling).is_exploding);
  EXPECT_FALSE(Judge(0, 300, falling).is_exploding);
}

TEST(LossTest, TheStepsLossIsItsPlainestAndNeverAValidationLoss) {
  StepLoss loss;
  AddScalar(loss, "val_loss", 9);
  AddScalar(loss, "loss_scale", 9);
  EXPECT_FALSE(loss.value());
  AddScalar(loss, "router_loss", 5);
  AddScalar(loss, "train/Loss", 1);
  AddScalar(loss, "aux_loss", 5);
  AddScalar(loss, "train/Loss", 2);
  EXPECT_EQ(loss.value(), 1.5);
  EXPECT_EQ(loss.name(), "train/Loss");
}

}  // namespace
}  // namespace healthpill

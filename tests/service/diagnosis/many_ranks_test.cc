// Jobs so large that one rank stands for all that are equivalent.
#include "service/diagnosis/trace/ranks.h"
#include "tests/service/diagnosis/simulated_run.h"

namespace healthpill::diagnosis {
namespace {

class ManyRanksTest : public testing::Test {
 protected:
  static constexpr int kRanks = 24;

  ManyRanksTest() { run_.KeepRanksInStep(); }

  size_t RanksExamined() {
    const auto reader = run_.sandbox().Reader();
    const std::vector<store::StoredAttempt> attempts = reader->Attempts().value();
    return ExamineRanks(*reader, attempts, std::nullopt).value().size();
  }

  SimulatedRun run_;
};

TEST_F(ManyRanksTest, TheCulpritStandsOutFromMasksOverflowsAndWreckage) {
  for (int step = 0; step < 12; ++step) {
    for (int rank = 0; rank < kRanks; ++rank) {
      const auto bad_if = [](bool is_bad) { return is_bad ? NAN : 1.0; };
      const bool failed = step > 8 || (step == 8 && rank == 19);
      const double weight = step >= 8 ? NAN : step;
      run_.Step({{"scores", {(step + rank) % 3 == 0 && step < 8 ? -INFINITY : 0, 1}},
                 {"y", {bad_if(failed)}},
                 {"z", {step > 9 && rank % 2 == 0 ? INFINITY : bad_if(failed)}},
                 {"loss", {bad_if(failed)}},
                 Gradient("a", {bad_if(step >= 8 || (step == 4 && rank % 5 == 0))}),
                 Gradient("w", {bad_if(step >= 8 || step == 4)}),
                 Weight("w", {weight, weight})},
                rank);
      if (step == 4) run_.Skip(rank);
    }
  }
  EXPECT_EQ(run_.Origin(), "19/8 y:0");
  const Diagnosis diagnosis = run_.Diagnose();
  EXPECT_EQ(diagnosis.ranks, kRanks);
  EXPECT_EQ(diagnosis.records, kRanks * 12 * 7);
  EXPECT_EQ(diagnosis.spread.size(), kRanks);
  EXPECT_LE(RanksExamined(), 4);
  EXPECT_EQ(run_.Diagnose(8).origin->attempt.rank, 19);
}

TEST_F(ManyRanksTest, RanksThatRouteToOtherExpertsAreEquivalent) {
  int64_t records = 0;
  for (int step = 0; step < 6; ++step) {
    for (int rank = 0; rank < kRanks; ++rank) {
      const double value = step > 4 || (step == 4 && rank == 13) ? NAN : 1;
      std::vector<Seen> tensors = {{"router", {value}}};
      for (int expert = 0; expert < 5; ++expert) {
        if ((rank >> expert) % 2 == 1) tensors.push_back({std::to_string(expert), {value}});
      }
      tensors.push_back(Weight("w", {step >= 4 ? NAN : 1.0 * step}));
      records += std::ssize(tensors);
      run_.Step(tensors, rank);
      run_.Skip(rank, /*skipped=*/false);
    }
  }
  EXPECT_EQ(run_.Origin(), "13/4 router:0");
  EXPECT_EQ(run_.Diagnose().records, records);
  EXPECT_EQ(RanksExamined(), 2);
}

TEST_F(ManyRanksTest, ACollapseOverOneRanksGradientsIsNotIgnored) {
  for (int step = 0; step < 20; ++step) {
    for (int rank = 0; rank < kRanks; ++rank) {
      run_.Step({{"loss", {1}}, Gradient("w", {rank == 11 && step > 0 ? INFINITY : 1})}, rank);
      if (step > 0) run_.Skip(rank);
    }
  }
  EXPECT_EQ(run_.Origin(), "11/1 w:0");
}

TEST_F(ManyRanksTest, ARankThatAnotherStandsForStillGetsItsOwnWarnings) {
  for (int step = 0; step < 10; ++step) {
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank >= 22 && step > 3) continue;
      run_.Step({{"y", {rank == 7 && step == 6 ? 1e4 : 1}}}, rank);
    }
  }
  EXPECT_THAT(run_.Warnings(), testing::ElementsAre("spike 7 y:0", "silent_rank 22 "));
  EXPECT_EQ(run_.Diagnose().warnings.list.back().others, 1);
  EXPECT_EQ(RanksExamined(), 1);
}

TEST_F(ManyRanksTest, RanksThatWereKilledAtDifferentPointsAreEquivalent) {
  constexpr int kTensors = 12;
  for (int rank = 0; rank < kRanks; ++rank) {
    const int end = rank == 5 ? (8 * kTensors) + 3 : (9 * kTensors) - rank;
    for (int step = 0; step * kTensors < end; ++step) {
      std::vector<Seen> tensors = {{"mask", {0, -INFINITY}}, {"other_mask", {0, -INFINITY}}};
      tensors.push_back({"loss", {step == 8 && rank == 5 ? NAN : 1}});
      while (tensors.size() < kTensors) {
        tensors.push_back(
            Weight("w" + std::to_string(tensors.size()), {step == 8 ? NAN : 1.0 * step}));
      }
      const bool is_whole = (step + 1) * kTensors <= end;
      tensors.resize(is_whole ? kTensors : end % kTensors);
      run_.Step(tensors, rank);
      if (is_whole) run_.Skip(rank, /*skipped=*/false);
    }
  }
  EXPECT_EQ(run_.Origin(), "5/8 loss:0");
  EXPECT_EQ(run_.Diagnose().spread.size(), 9);
  EXPECT_LE(RanksExamined(), 4);
}

}  // namespace
}  // namespace healthpill::diagnosis

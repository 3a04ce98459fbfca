// The recorder's encoding, as protobuf itself reads it.
#include "service/recorder/wire.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

#include "proto/healthpill/v1/collector.pb.h"
#include "service/recorder/earlier_steps.h"
#include "tests/service/recorder/rows.h"

namespace healthpill::recorder {
namespace {

void ExpectBatch(const std::string& encoded, const std::string& text) {
  v1::Batch actual;
  v1::Batch expected;
  ASSERT_TRUE(actual.ParseFromString(encoded));
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &expected));
  EXPECT_EQ(actual.DebugString(), expected.DebugString());
}

Reading WithPill(const Pill& pill) { return {LazyPill(pill), "float32", {1, 207}, "cuda:5"}; }

TEST(WireTest, EveryFieldOfAStepArrivesBesideTheRestOfTheBatch) {
  Reading shard = WithPill({210, 1, 3, 1, 2, 3, 200, -8, 16, 4, 96});
  shard.shard = {1, 3, {3, 207}};
  Row scaled = RowOf("größe", shard, Role::kLocalGradient);
  scaled.wall_time_us = 1'700'000'000'000'000;
  scaled.scale = std::make_shared<LazyPill>(*Reading::OfNumber(8).pill);
  Row odd = RowOf("odd", Reading{}, Role::kWeight);
  odd.reading = "it is odd";
  const Row text = RowOf("text", Reading{{}, "string", {}, "cpu"}, Role::kOther);
  const auto part = PartOf(INT64_MIN, {scaled, text, odd}, Outcome::kSkipped);
  part->first_order = int64_t{1} << 40;
  part->Settle();

  ExpectBatch(EncodeStatus({2, 5}, /*is_closing=*/true) + EncodePart(*part) +
                  EncodePart(*PartOf(7, {}, Outcome::kPending)),
              R"(drops { steps: 2 tensors: 5 }
                 closing: true
                 steps {
                   number: -9223372036854775808 first_order: 1099511627776 outcome: OUTCOME_SKIPPED
                   tensors {
                     name: "größe" role: ROLE_LOCAL_GRADIENT dtype: "float32" shape: [1, 207]
                     device: "cuda:5" wall_time_us: 1700000000000000
                     pill { nan: 1 neg_inf: 3 negative: 1 zero: 2 positive: 3 pos_inf: 200
                            min: -1 max: 2 mean: 0.5 variance: 1.5 }
                     shard { index: 1 count: 3 whole_shape: [3, 207] }
                   }
                   tensors { name: "text" dtype: "string" device: "cpu" }
                   tensors { name: "odd" failure: "it is odd" }
                 }
                 steps { number: 7 outcome: OUTCOME_PENDING })");
}

TEST(WireTest, EachRoleAndOutcomeHasItsNumber) {
  const auto step_of = [](Role role, Outcome outcome) {
    v1::Batch batch;
    EXPECT_TRUE(batch.ParseFromString(EncodePart(*PartOf(0, {RowOf("x", {1.0}, role)}, outcome))));
    return std::pair(batch.steps(0).tensors(0).role(), batch.steps(0).outcome());
  };
  using enum Role;
  using enum Outcome;
  EXPECT_EQ(step_of(kOther, kUnknown), std::pair(v1::ROLE_UNSPECIFIED, v1::OUTCOME_UNSPECIFIED));
  EXPECT_EQ(step_of(kActivation, kPending), std::pair(v1::ROLE_ACTIVATION, v1::OUTCOME_PENDING));
  EXPECT_EQ(step_of(kGradient, kApplied), std::pair(v1::ROLE_GRADIENT, v1::OUTCOME_APPLIED));
  EXPECT_EQ(step_of(kWeight, kSkipped), std::pair(v1::ROLE_WEIGHT, v1::OUTCOME_SKIPPED));
  EXPECT_EQ(step_of(kOptimizer, kHalted), std::pair(v1::ROLE_OPTIMIZER, v1::OUTCOME_HALTED));
}

TEST(WireTest, CausesAndDivergencesArrive) {
  const Reading zero =
      WithPill({.count = 207, .zero = 207, .min = 0, .max = 0, .mean = 0, .variance = 0});
  const std::string fields =
      R"(dtype: "float32" shape: [1, 207] device: "cuda:5" pill { zero: 207 })";
  const auto part = PartOf(3, {});
  part->first_order = 10;
  part->answers.push_back({2,
                           "head",
                           {.op = "log",
                            .output = zero,
                            .operands = {{"x", zero, Input::Kind::kIgnoredLabel}, {"y"}},
                            .frames = {{"a.py", 4, "x.log"}},
                            .rows = {0, 6},
                            .is_backward = true,
                            .hidden_by = "where"}});
  part->trend = {.loss = "loss", .divergence = Divergence{1, 2, 0.5, 9, 0.75, 0}};

  ExpectBatch(EncodePart(*part), R"(
      steps { number: 3 first_order: 10 outcome: OUTCOME_APPLIED }
      divergences { loss: "loss" first_step: 1 found_step: 2 earlier_level: 0.5 level: 9
                    recovery_level: 0.75 has_ended: true }
      causes { step: 3 order: 12 tensor: "head" op: "log" is_backward: true hidden_by: "where"
               rows: [0, 6] frames { file: "a.py" line: 4 text: "x.log" }
               output { name: "log" role: ROLE_GRADIENT )" +
                                     fields + R"( }
               operands { kind: OPERAND_KIND_IGNORED_LABEL
                          tensor { name: "x" role: ROLE_ACTIVATION )" +
                                     fields + R"( } }
               operands { tensor { name: "y" role: ROLE_ACTIVATION } } })");
}

TEST(WireTest, WhatIsSaidOnceArrives) {
  const std::string source(300, 'x');
  ExpectBatch(EncodeTrainer({"run", "job", 3, 8, "id", 2, 5, "^a", "node", "p", 77, 1234, "boot"}) +
                  EncodeTime(99) + EncodeNode({"b", "Add", {"a", ""}, {"Log"}, "m.py", 9, true}) +
                  EncodeSource({"m.py", source}) + EncodeBlindSpot("it hides") +
                  EncodeSavedInputs(4, "in.pt", "unit.pt", "python3"),
              R"(trainer { run: "run" fallback_run: "job" rank: 3 ranks: 8 id: "id" every: 2
                           send_every: 5 include: "^a" runs_rules: true start_time_us: 77 pid: 1234
                           pid_space: "boot" host: "node" process: "p" }
                 time_us: 99
                 nodes { name: "b" op: "Add" inputs: ["a", ""] through: "Log" file: "m.py" line: 9
                         is_trained: true }
                 blind_spots: "it hides"
                 saved_inputs { step: 4 path: "in.pt" unit_path: "unit.pt" python: "python3" }
                 source_files { path: "m.py" text: ")" +
                  source + "\" }");
}

TEST(WireTest, ALightStepAndACausesCandidatesArrive) {
  const auto part = PartOf(3, {});
  part->is_light = true;
  part->answers.push_back({.cause = {.candidates = {{"div", {"a.py", 4, "a / b"}}}}});
  v1::Batch batch;
  ASSERT_TRUE(batch.ParseFromString(EncodePart(*part)));
  EXPECT_TRUE(batch.steps(0).is_light());
  EXPECT_EQ(batch.causes(0).candidates(0).ShortDebugString(),
            R"(op: "div" frame { file: "a.py" line: 4 text: "a / b" })");
}

TEST(WireTest, FindingsSummariesAndTheStatusArrive) {
  const Finding finding{"growth", "w", Role::kWeight, 9, 2, 4, 0, true, "grows"};
  Part part{.step = 9, .outcome = Outcome::kApplied, .summary = Summary{1, 0.5, 0xFFFFFFFF}};
  ExpectBatch(EncodeFindings({&finding, 1}) + EncodePart(part), R"(
      steps { number: 9 outcome: OUTCOME_APPLIED
              summary { inputs_digest: 1 gradient_norm: 0.5 weights_digest: 4294967295 } }
      findings { kind: "growth" tensor: "w" role: ROLE_WEIGHT found_step: 9 order: 2 first_step: 4
                 has_ended: true is_confirmed: true evidence: "grows" })");

  const std::vector<std::string> losses = {"it is full"};
  const ToldFailure failure{
      {.step = 7, .tensor = "x", .role = Role::kGradient}, true, "why", {{"a.py", 3, "x"}}};
  v1::Batch batch;
  ASSERT_TRUE(batch.ParseFromString(EncodeFileStatus({1, 2}, true, losses, failure)));
  batch.mutable_status()->clear_time_us();
  ExpectBatch(batch.SerializeAsString(), R"(
      status { drops { steps: 1 tensors: 2 } closing: true losses: "it is full"
               failure { step: 7 tensor: "x" role: ROLE_GRADIENT is_divergence: true why: "why"
                         source { file: "a.py" line: 3 text: "x" } } })");
}

TEST(WireTest, EarlierStepsAreReadAsProtobufWritesThem) {
  v1::EarlierSteps sent;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(R"(
      first { number: 1 }
      latest { number: 70 is_light: true outcome: OUTCOME_SKIPPED
               tensors { name: "w" role: ROLE_WEIGHT dtype: "bfloat16" shape: [2, 300] shard {}
                         pill { nan: 1 zero: 2 positive: 597 max: 3 mean: 1.5 variance: 2 } } })",
                                                            &sent));
  const rules::EarlierSteps read = DecodeEarlierSteps(sent.SerializeAsString()).value();
  EXPECT_EQ(std::get<Step>(read.first.at(0)).number, 1);
  const auto& step = std::get<Step>(read.latest.at(1));
  EXPECT_TRUE(step.ended && step.filtered && step.skipped == true);
  const auto& record = std::get<Record>(read.latest.at(0));
  EXPECT_EQ(std::tie(record.step, record.tensor, record.role, record.dtype, record.shape),
            std::tuple(70, "w", Role::kWeight, DType::kBFloat16, Shape{2, 300}));
  const auto& pill = std::get<Pill>(record.summary);
  EXPECT_EQ(std::tie(pill.count, pill.nan, pill.min, pill.max, pill.mean, pill.variance),
            std::tuple(600U, 1U, 0, 3, 1.5, 2));
  EXPECT_FALSE(DecodeEarlierSteps("\x0a\x05").ok());
}

}  // namespace
}  // namespace healthpill::recorder

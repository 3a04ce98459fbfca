#include "service/ingest/native/stream.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "kernels/reference.h"
#include "service/model/cause.h"
#include "tests/service/sandbox.h"

namespace healthpill::native {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

v1::Batch Batch(const std::string& text) {
  v1::Batch batch;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &batch));
  return batch;
}

constexpr const char* kTwoTensors = R"(
  trainer { run: "r" rank: 2 id: "x" }
  drops { steps: 3 tensors: 9 }
  steps {
    number: 5
    tensors { name: "a" dtype: "float32" pill { nan: 1 } }
    tensors { name: "b" dtype: "float17" }
    tensors { name: "a" dtype: "int8" data: "\007" }
  })";

class NativeStreamTest : public testing::Test {
 protected:
  NativeStreamTest() { Restart(); }

  void Restart(const std::string& run = "") {
    writer_.reset();
    writer_ = sandbox_.Writer();
    trainers_ = TrainerRegistry::Create(run, *writer_).value();
  }

  Stream Open() { return Stream({*engine_, *writer_, *trainers_, debugger_}); }
  v1::Acknowledgement Send(const std::string& text) { return Open().Receive(Batch(text)).value(); }

  Sandbox sandbox_;
  std::unique_ptr<store::Writer> writer_;
  std::unique_ptr<Engine> engine_ = Engine::Create({.device = Device::kCpu}).value();
  std::unique_ptr<TrainerRegistry> trainers_;
  debugger::Debugger debugger_{{}};
};

TEST_F(NativeStreamTest, ABatchIsStoredOnceHoweverOftenItIsSent) {
  for (int turn = 0; turn < 3; ++turn) {
    if (turn == 2) Restart();
    const v1::Acknowledgement acknowledgement = Send(kTwoTensors);
    EXPECT_EQ(acknowledgement.stored_batches(), 1);
    ASSERT_EQ(acknowledgement.refusals_size(), 1);
    EXPECT_THAT(sandbox_.Keys(), ElementsAre("r/2/0/5/0 a", "r/2/0/5/2 a"));
  }
  const auto reader = sandbox_.Reader();
  const store::StoredAttempt attempt = reader->Attempts().value().at(0);
  EXPECT_EQ(attempt.drops.records, 9);
  EXPECT_EQ(reader->Rejects({&attempt, 1}).value()[0].at(0).count, 1);
  const store::StoredStep step = reader->Steps(attempt).value().at(0);
  EXPECT_EQ(step.records, 2);
  EXPECT_EQ(step.bad_records, 1);
}

TEST_F(NativeStreamTest, AnotherIdOrNoneIsAnotherAttempt) {
  for (const std::string id : {"x", "y", "", ""}) {
    Send("trainer { run: ' r ' id: '" + id + "' } steps { tensors { name: 'a' dtype: 'bool' } }");
  }
  EXPECT_THAT(sandbox_.Keys(),
              ElementsAre("r/0/0/0/0 a", "r/0/1/0/0 a", "r/0/2/0/0 a", "r/0/3/0/0 a"));
}

TEST_F(NativeStreamTest, ARunIsNamedByTheTrainerThenTheServerThenTheJob) {
  const auto run_of = [&](const std::string& trainer) {
    return trainers_->Admit(Batch("trainer {" + trainer + "}").trainer()).value()->run;
  };
  EXPECT_EQ(run_of("fallback_run: 'job'"), "job");
  EXPECT_THAT(run_of(""), StartsWith("run-"));
  EXPECT_NE(run_of(""), run_of(""));
  Restart("served");
  EXPECT_EQ(run_of("fallback_run: 'job'"), "served");
  EXPECT_EQ(run_of("run: 'own'"), "own");
}

TEST_F(NativeStreamTest, AStreamMustSayWhoItIs) {
  EXPECT_THAT(Open().Receive(Batch("steps {}")).status().ToString(), HasSubstr("`trainer`"));
  EXPECT_THAT(Open().Receive(Batch("trainer { rank: -1 }")).status().ToString(), HasSubstr("rank"));
}

TEST_F(NativeStreamTest, OutcomesAreKeptApart) {
  Send(
      "trainer {} steps { number: 0 } steps { number: 1 outcome: OUTCOME_APPLIED }"
      "steps { number: 2 outcome: OUTCOME_SKIPPED } steps { number: 3 outcome: OUTCOME_PENDING }");
  const auto reader = sandbox_.Reader();
  std::vector<std::string> outcomes;
  const std::vector<store::StoredStep> steps =
      reader->Steps(reader->Attempts().value().at(0)).value();
  for (const Step& step : steps) {
    outcomes.emplace_back(!step.ended     ? "pending"
                          : !step.skipped ? "ended"
                          : *step.skipped ? "skipped"
                                          : "applied");
  }
  EXPECT_THAT(outcomes, ElementsAre("ended", "applied", "skipped", "pending"));
}

TEST_F(NativeStreamTest, LightStepsAndCandidatesAreKept) {
  Send(R"(trainer {} steps { number: 0 } steps { number: 1 is_light: true }
          causes { step: 1 candidates { op: "div" frame { file: "m.py" line: 7 text: " a / b " } }
                           candidates { op: "add" } })");
  const auto reader = sandbox_.Reader();
  const store::StoredAttempt attempt = reader->Attempts().value().at(0);
  const std::vector<store::StoredStep> steps = reader->Steps(attempt).value();
  EXPECT_FALSE(steps.at(0).filtered);
  EXPECT_TRUE(steps.at(1).filtered);
  std::vector<Fact> facts = reader->Facts({&attempt, 1}).value()[0];
  std::erase_if(facts, [](const Fact& fact) { return fact.kind != Fact::kCause; });
  const Cause cause = healthpill::ToCause(facts.at(0)).value();
  ASSERT_EQ(cause.candidates.size(), 2);
  EXPECT_EQ(cause.candidates[0].source.value().text, "a / b");
  EXPECT_EQ(cause.candidates[1].op, "add");
  EXPECT_FALSE(cause.candidates[1].source);
}

TEST_F(NativeStreamTest, ATensorMayBeCutAnywhereAndIsAcknowledgedWhenWhole) {
  std::vector<float> values(1000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i * i % 37) - 9;
  const std::string bytes(reinterpret_cast<const char*>(values.data()), 4000);
  v1::Batch first = Batch(
      "trainer {} steps { tensors { name: 'a' dtype: 'float32' shape: 1000 continues: true } }");
  first.mutable_steps(0)->mutable_tensors(0)->set_data(bytes.substr(0, 1001));
  v1::Batch second;
  second.set_more_data(bytes.substr(1001, 2));
  v1::Batch third;
  third.set_more_data(bytes.substr(1003));
  Stream stream = Open();
  EXPECT_EQ(stream.Receive(first)->stored_batches(), 0);
  EXPECT_EQ(stream.Receive(second)->stored_batches(), 0);
  EXPECT_THAT(sandbox_.Keys(), IsEmpty());
  EXPECT_EQ(stream.Receive(third)->stored_batches(), 3);
  const Pill expected = ReferencePill(DType::kFloat32, std::as_bytes(std::span(values)));
  EXPECT_EQ(Disagreement(expected, std::get<Pill>(sandbox_.Records().at(0).summary)), "");
}

TEST_F(NativeStreamTest, AMalformedTensorCostsOnlyItself) {
  const std::vector<std::pair<std::string, std::string>> faults = {
      {"dtype: 'bool'", "no name"},
      {"name: 'x' dtype: 'int8' shape: -1", "negative dimension"},
      {"name: 'x' dtype: 'int64' shape: [4611686018427387904, 4]", "too large"},
      {"name: 'x' dtype: 'int8' shape: 2 data: 'a'", "fewer bytes"},
      {"name: 'x' dtype: 'int8' shape: 2 data: 'a' continues: true", "fewer bytes"},
      {"name: 'x' dtype: 'int8' data: 'ab'", "more bytes"},
      {"name: 'x' dtype: 'int8' pill { zero: 2 }", "do not add up"},
      {"name: 'x' dtype: 'int8' pill { zero: 2 nan: 18446744073709551615 }", "do not add up"},
      {"name: 'x' dtype: 'string' data: 'a'", "no content"},
      {"name: 'x' dtype: 'int8' shard { index: 2 count: 2 }", "shard 2 of 2"},
      {"name: 'x' failure: 'why'", "could not reduce it: why"}};
  for (const auto& [tensor, reason] : faults) {
    const v1::Acknowledgement acknowledgement =
        Send("trainer { run: 'r' } steps { tensors {" + tensor +
             "} tensors { name: 'ok' dtype: 'bool' data: '\\001' } }");
    ASSERT_EQ(acknowledgement.refusals_size(), 1) << tensor;
    EXPECT_THAT(acknowledgement.refusals(0).reason(), HasSubstr(reason));
  }
  EXPECT_EQ(sandbox_.Records().size(), faults.size());
  EXPECT_EQ(sandbox_.Rejects().size(), faults.size());
}

TEST_F(NativeStreamTest, WhatCannotBeStoredIsNotAcknowledged) {
  const absl::Status status = [&] {
    const FullDisk full_disk;
    return Open().Receive(Batch(kTwoTensors)).status();
  }();
  EXPECT_TRUE(absl::IsUnavailable(status)) << status;

  Send(kTwoTensors);
  EXPECT_EQ(sandbox_.Records().size(), 2);
  EXPECT_THAT(sandbox_.Rejects(), ElementsAre(HasSubstr("float17")));  // Nothing was lost.
}

}  // namespace
}  // namespace healthpill::native

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <fstream>
#include <future>
#include <thread>

#include "kernels/reference.h"
#include "service/store/schema.h"
#include "service/store/writer.h"
#include "tests/service/sandbox.h"

namespace healthpill::store {
namespace {

using std::chrono_literals::operator""ms;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

constexpr Pill kFinite{.count = 1, .positive = 1, .min = 2, .max = 2, .mean = 2, .variance = 0};

class StoreTest : public testing::Test {
 protected:
  void Write(int64_t step, int64_t order, const std::string& tensor,
             const Summary& summary = kFinite) {
    writer_->Write(attempt_,
                   Record{.step = step, .order = order, .tensor = tensor, .summary = summary});
  }

  void Commit() {
    const auto done = std::make_shared<std::promise<void>>();
    writer_->Commit([done] { done->set_value(); });
    done->get_future().wait();
  }

  Sandbox sandbox_;
  std::unique_ptr<Writer> writer_ =
      Writer::Open(sandbox_.logdir(), {.commit_delay = 5ms, .patience = 20ms}).value();
  std::shared_ptr<const Attempt> attempt_ = std::make_shared<Attempt>(Attempt{.run = "r"});
};

TEST_F(StoreTest, KeepsEveryFieldAndTellsNanFromUnknown) {
  const std::string name("a'); DROP TABLE records;\0\xFF", 26);
  const Pill extreme{.count = 1ULL << 40,
                     .negative = 1ULL << 39,
                     .positive = 1ULL << 39,
                     .min = -1e308,
                     .max = 5e-324,
                     .mean = 0.1,
                     .variance = INFINITY};
  writer_->Write(attempt_, Record{-3, 0, 1'800'000'000'000'001, "gpu", name, Role::kLocalGradient,
                                  DType::kFloat64, Shape{1LL << 40, 0}, extreme});
  writer_->Write(attempt_,
                 Record{.order = 1, .shape = Shape{}, .summary = Pill{.count = 2, .nan = 2}});
  Write(0, 2, "count", NanCount{0});
  Write(0, 3, "nothing", {});
  Commit();

  const std::vector<StoredRecord> records = sandbox_.Records();
  ASSERT_THAT(records, SizeIs(4));
  EXPECT_THAT(
      static_cast<const Record&>(records[0]),
      testing::FieldsAre(-3, 0, 1'800'000'000'000'001, "gpu", name, Role::kLocalGradient,
                         DType::kFloat64, Shape{1LL << 40, 0}, testing::_, testing::IsFalse()));
  EXPECT_EQ(Disagreement(extreme, std::get<Pill>(records[0].summary)), "");
  EXPECT_EQ(Disagreement({.count = 2, .nan = 2}, std::get<Pill>(records[1].summary)), "");
  EXPECT_EQ(records[1].shape, Shape{});
  EXPECT_EQ(std::get<NanCount>(records[2].summary).nan, 0);
  EXPECT_EQ(records[2].shape, std::nullopt);
  EXPECT_EQ(records[2].dtype, std::nullopt);
  EXPECT_TRUE(std::holds_alternative<std::monostate>(records[3].summary));
}

TEST_F(StoreTest, ARecordSentTwiceIsStoredAndCountedOnce) {
  for (int i = 0; i < 2; ++i) {
    for (int order = 0; order < 100; ++order) Write(1, order, "t", NanCount{1});
    Commit();
  }
  Reader reader = sandbox_.Reader();
  const std::vector<StoredStep> steps = reader.Steps(reader.Attempts().value()[0]).value();
  EXPECT_EQ(steps.at(0).records, 100);
  EXPECT_EQ(steps.at(0).bad_records, 100);
  EXPECT_THAT(sandbox_.Records(), SizeIs(100));
}

TEST_F(StoreTest, FiltersCombineAndRecordsComeInOrder) {
  for (int step = 0; step < 3; ++step) {
    Write(step, 2, "a:0");
    Write(step, 1, "b:0", NanCount{static_cast<uint64_t>(step)});
    Write(step, 0, "ab:0");
  }
  Commit();
  const auto found = [&](const RecordFilter& filter) {
    std::string keys;
    for (const Record& record : sandbox_.Records(filter)) {
      keys += std::to_string(record.step) + record.tensor + " ";
    }
    return keys;
  };
  EXPECT_EQ(found({.step = 1}), "1ab:0 1b:0 1a:0 ");
  EXPECT_EQ(found({.step = 1, .tensor = NamePattern::Parse("^a").value()}), "1ab:0 1a:0 ");
  EXPECT_EQ(found({.only_bad = true}), "1b:0 2b:0 ");
  EXPECT_EQ(found({.step = 7}), "");
}

TEST_F(StoreTest, CommitsByItselfWhileAReaderLooksOn) {
  Write(0, 0, "t");
  while (sandbox_.Records().empty()) std::this_thread::sleep_for(1ms);
  EXPECT_THAT(sandbox_.Keys(), ElementsAre("r/0/0/0/0 t"));
}

TEST_F(StoreTest, WritersThatOutrunTheStoreLoseNothing) {
  {
    std::vector<std::jthread> writers;
    for (int step = 0; step < 3; ++step) {
      writers.emplace_back([this, step] {
        for (int order = 0; order < 20'000; ++order) Write(step, order, "t");
      });
    }
  }
  writer_.reset();
  EXPECT_EQ(sandbox_.Records().size(), 60'000);
}

TEST_F(StoreTest, AFullDiskLetsTrainingGoOnAndTheGapIsRecorded) {
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit full{0, limit.rlim_max};
  setrlimit(RLIMIT_FSIZE, &full);
  Write(0, 0, "t");
  Write(0, 1, "t");
  Commit();
  setrlimit(RLIMIT_FSIZE, &limit);
  Write(1, 0, "t");
  Commit();
  EXPECT_THAT(sandbox_.log(), HasSubstr("the store cannot write"));
  EXPECT_THAT(sandbox_.Keys(), ElementsAre("r/0/0/1/0 t"));
  EXPECT_THAT(sandbox_.Rejects(), ElementsAre(HasSubstr("2 records were discarded")));
}

TEST_F(StoreTest, RefusesASecondWriter) {
  EXPECT_THAT(Writer::Open(sandbox_.logdir()).status().ToString(),
              HasSubstr("another healthpill is writing"));
}

TEST_F(StoreTest, RefusesANewerFormatAndAForeignFile) {
  writer_.reset();
  const auto expect_refusal = [&](const char* reason) {
    EXPECT_THAT(Writer::Open(sandbox_.logdir()).status().ToString(), HasSubstr(reason));
    EXPECT_THAT(Reader::Open(sandbox_.logdir()).status().ToString(), HasSubstr(reason));
  };
  OpenForWriting(sandbox_.logdir()).value().RunScript("PRAGMA user_version = 2");
  expect_refusal("has format 2");
  sqlite::Database::Open(sandbox_.logdir() / kFileName, sqlite::Database::Access::kWrite)
      .value()
      .RunScript("PRAGMA application_id = 7");
  expect_refusal("not a healthpill store");
  std::filesystem::remove(sandbox_.logdir() / "healthpill.db-wal");
  std::ofstream(sandbox_.logdir() / kFileName) << std::string(5000, 'x');
  expect_refusal("not a database");
}

}  // namespace
}  // namespace healthpill::store

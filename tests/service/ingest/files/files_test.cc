#include <fmt/format.h>
#include <gmock/gmock.h>
#include <zlib.h>

#include <cmath>
#include <fstream>
#include <random>
#include <sstream>

#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/frames.h"
#include "service/ingest/files/importer.h"
#include "service/ingest/files/reader.h"
#include "tests/service/sandbox.h"

namespace healthpill::files {
namespace {

std::string Framed(const v1::Batch& batch) {
  const std::string message = batch.SerializeAsString();
  const auto bytes = [](const std::string& text) {
    return reinterpret_cast<const Bytef*>(text.data());
  };
  uLongf size = compressBound(message.size());
  std::string payload(size, 0);
  compress(reinterpret_cast<Bytef*>(payload.data()), &size, bytes(message), message.size());
  payload.resize(size);
  std::string header = "\x89HP\x01";
  const auto append = [&](uint64_t number) {
    for (int byte = 0; byte < 4; ++byte) header += static_cast<char>(number >> (8 * byte));
  };
  append(size);
  append(message.size());
  append(crc32_z(0, bytes(payload), size));
  append(crc32_z(0, bytes(header), header.size()));
  return header + payload;
}

// Half of a step, with one tensor that grows tenfold in each step and one that stays zero.
v1::Batch HalfStep(int half) {
  v1::Batch batch;
  batch.mutable_trainer()->set_run("r");
  batch.mutable_trainer()->set_id("i");
  const int number = half / 2;
  const bool is_second = half % 2 == 1;
  v1::Step& step = *batch.add_steps();
  step.set_number(number);
  step.set_first_order(half % 2);
  step.set_outcome(is_second ? v1::OUTCOME_APPLIED : v1::OUTCOME_PENDING);
  v1::Tensor& tensor = *step.add_tensors();
  tensor.set_name("t");
  tensor.set_dtype("float32");
  tensor.add_shape(2);
  tensor.set_role(is_second ? v1::ROLE_GRADIENT : v1::ROLE_ACTIVATION);
  v1::Pill& pill = *tensor.mutable_pill();
  const double value = is_second ? 0 : std::pow(10, number);
  pill.set_zero(is_second ? 2 : 0);
  pill.set_positive(is_second ? 0 : 2);
  pill.set_min(value);
  pill.set_max(value);
  pill.set_mean(value);
  return batch;
}

TEST(FramesTest, RandomDamageCostsOnlyTheFramesThatItTouches) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::string file;
    std::vector<int64_t> intact;
    for (int step = 0; step < 8; ++step) {
      std::string frame = Framed(HalfStep(2 * step));
      if (random() % 3 == 0) {
        char& byte = frame[random() % frame.size()];
        byte = static_cast<char>(byte ^ (1 + random() % 255));
      } else {
        intact.push_back(step);
      }
      file += frame;
    }
    std::istringstream stream(file);
    FrameReader frames(stream, file.size());
    std::vector<int64_t> read;
    v1::Batch batch;
    for (uint64_t offset = 0; offset < file.size();) {
      const Piece piece = frames.Read(offset, batch).value();
      ASSERT_NE(piece.kind, Piece::Kind::kTail);
      if (piece.kind == Piece::Kind::kBatch) read.push_back(batch.steps(0).number());
      offset = piece.end;
    }
    EXPECT_EQ(read, intact);
  }
}

// Reads a file that grows by this many frames at a time.
std::vector<std::string> FindingsOfGrowingFile(int frames_at_a_time) {
  constexpr int kFrames = 24;
  const Sandbox sandbox;
  std::filesystem::create_directories(sandbox.logdir());
  const auto tensors = std::make_shared<TensorTable>();
  const auto cataloger = std::make_shared<Cataloger>(tensors);
  std::unique_ptr<store::Reader> reader;
  for (int half = 0; half < kFrames; ++half) {
    std::ofstream(sandbox.logdir() / "a.pills", std::ios::app) << Framed(HalfStep(half));
    if ((half + 1) % frames_at_a_time != 0) continue;
    const CatalogedFile file{Scan(sandbox.logdir()).files.at(0), cataloger, tensors};
    reader = MakeReader(std::make_shared<CatalogedFiles>(1, file));
    EXPECT_EQ(reader->CountRecords(reader->Attempts().value()).value(), half + 1);
  }
  const auto stored = reader->Findings(reader->Attempts().value(), 0).value();
  std::vector<std::string> findings;
  for (const Finding& finding : stored.at(0)) {
    findings.push_back(finding.kind + " " + finding.evidence);
  }
  return findings;
}

TEST(FilesReaderTest, RulesGoOnWhereTheyStoppedEvenWithinAStep) {
  const std::vector<std::string> at_once = FindingsOfGrowingFile(24);
  EXPECT_THAT(at_once, testing::ElementsAre(testing::StartsWith("vanished_gradient"),
                                            testing::StartsWith("growth")));
  EXPECT_EQ(FindingsOfGrowingFile(3), at_once);
}

// All that a reader says of the steps in an interval, as text.
std::vector<std::string> Described(store::Reader& reader, store::Interval steps, uint64_t width) {
  const std::vector<store::StoredAttempt> attempts = reader.Attempts().value();
  std::vector<std::string> lines;
  for (const store::StoredStep& step :
       reader.Steps(attempts.at(0), steps).value_or(std::vector<store::StoredStep>())) {
    lines.push_back(fmt::format("{} {} {} {} {}:", step.number, step.ended, step.records,
                                step.bad_records, step.pattern));
    const std::vector<Record> records = reader.Records(attempts[0], step.number).value();
    for (const Record& each : records) lines.back() += fmt::format(" {}", each.order);
  }
  const auto digests = reader.Digests(attempts, steps, width).value();
  for (const store::Digest& each : digests[0]) {
    lines.push_back(fmt::format("{} {} {} {} {} {} {}", each.part, each.steps, each.numbers.first,
                                each.numbers.last, each.records, each.bad_records,
                                each.bad_numbers.last));
  }
  const auto groups = reader.GroupSteps(attempts).value();
  for (const store::StepGroup& each : groups[0]) {
    lines.push_back(fmt::format("{} {} {}", each.step.number, each.count, each.last_number));
  }
  return lines;
}

TEST(FilesReaderTest, AgreesWithSqliteOnStepsThatComeInPartsAndOutOfOrder) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 10; ++trial) {
    const Sandbox sandbox;
    std::filesystem::create_directories(sandbox.logdir());
    std::string file;
    for (int order = 0, number = -20; order < 100; ++order) {
      number += random() % 8 == 0 ? static_cast<int>(random() % 21) - 10 : 1;
      v1::Batch batch = HalfStep(random() % 8 == 0 ? 2 : 3);
      v1::Step& step = *batch.mutable_steps(0);
      step.set_number(number);
      step.set_first_order(order);
      if (random() % 10 == 0) {
        step.mutable_tensors(0)->mutable_pill()->Clear();
        step.mutable_tensors(0)->mutable_pill()->set_nan(2);
      }
      // Noise that fills sections.
      std::ranges::generate_n(std::back_inserter(*batch.mutable_more_data()), 2000,
                              [&] { return static_cast<char>(random()); });
      file += Framed(batch);
    }
    std::ofstream(sandbox.logdir() / "a.pills") << file;
    const std::vector<RankFile> files = Scan(sandbox.logdir()).files;
    ASSERT_THAT(Import(files, "", sandbox.location(), [](double) {}).value(), testing::IsEmpty());
    const auto tensors = std::make_shared<TensorTable>();
    const CatalogedFile cataloged{files.at(0), std::make_shared<Cataloger>(tensors), tensors};
    const auto reader = MakeReader(std::make_shared<CatalogedFiles>(1, cataloged));
    for (const store::Interval steps : {store::Interval(), {-5, 33}}) {
      EXPECT_EQ(Described(*reader, steps, 7), Described(*sandbox.Reader(), steps, 7));
    }
  }
}

}  // namespace
}  // namespace healthpill::files

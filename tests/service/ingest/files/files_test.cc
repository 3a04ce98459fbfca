#include <gmock/gmock.h>
#include <zlib.h>

#include <cmath>
#include <fstream>
#include <random>
#include <sstream>

#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/frames.h"
#include "service/ingest/files/replayer.h"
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

// Replays a file that grows by this many frames at a time, each time with a new Replayer.
std::vector<std::string> FindingsOfReplay(int frames_at_a_time) {
  constexpr int kFrames = 24;
  const Sandbox sandbox;
  std::filesystem::create_directories(sandbox.logdir());
  Cursor cursor;
  std::string memory;
  for (int half = 0; half < kFrames; ++half) {
    std::ofstream(sandbox.logdir() / "a.pills", std::ios::app) << Framed(HalfStep(half));
    if ((half + 1) % frames_at_a_time != 0) continue;
    const auto replayer = Replayer::Open(sandbox.location()).value();
    EXPECT_EQ(replayer->Replay(Scan(sandbox.logdir()).files.at(0), cursor, memory),
              absl::OkStatus());
  }
  EXPECT_THAT(sandbox.Records(), testing::SizeIs(kFrames));
  const auto reader = sandbox.Reader();
  const auto stored = reader->Findings(reader->Attempts().value(), 0).value();
  std::vector<std::string> findings;
  for (const Finding& finding : stored.at(0)) {
    findings.push_back(finding.kind + " " + finding.evidence);
  }
  return findings;
}

TEST(ReplayerTest, RulesGoOnWhereTheyStoppedEvenWithinAStep) {
  const std::vector<std::string> at_once = FindingsOfReplay(24);
  EXPECT_THAT(at_once, testing::ElementsAre(testing::StartsWith("vanished_gradient"),
                                            testing::StartsWith("growth")));
  EXPECT_EQ(FindingsOfReplay(3), at_once);
}

}  // namespace
}  // namespace healthpill::files

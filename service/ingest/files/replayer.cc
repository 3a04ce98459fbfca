#include "service/ingest/files/replayer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <fstream>

#include "kernels/status_macros.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/frames.h"
#include "service/ingest/native/stream.h"

namespace healthpill::files {
namespace {

// A trainer writes at least every ten seconds. The rest allows for caches and for clocks that
// differ.
constexpr int64_t kMicrosecondsUntilGone = 120'000'000;
constexpr size_t kMostDamageNamed = 8;

std::string OwnPidSpace() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::filesystem::path space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : boot + " " + space.string();
}

Fact DamageFact(const RankFile& file, uint64_t begin, const Piece& piece, size_t earlier) {
  const std::string path = file.path.string();
  const std::string fault = piece.kind == Piece::Kind::kTooLarge
                                ? fmt::format("is past a batch's limits of {} bytes and {} parts",
                                              kMaxMessageBytes, kMaxBatchParts)
                                : "is damaged";
  return {std::string(Fact::kBlindSpot),
          earlier < kMostDamageNamed
              ? fmt::format("{} {} from byte {} to byte {}, and what it held there is lost", path,
                            fault, begin, piece.end)
              : fmt::format("{} is damaged in yet more places", path)};
}

absl::Status ReadFrames(const RankFile& file, native::Stream& stream, Cursor& cursor,
                        std::vector<Fact>& damage) {
  std::ifstream bytes(file.path, std::ios::binary);
  FrameReader frames(bytes, file.size);
  for (v1::Batch batch;;) {
    HP_ASSIGN_OR_RETURN(const Piece piece, frames.Read(cursor.offset, batch));
    if (piece.kind == Piece::Kind::kTail) return absl::OkStatus();
    const uint64_t begin = std::exchange(cursor.offset, piece.end);
    if (piece.kind != Piece::Kind::kBatch || batch.trainer().id() != file.id) {
      if (const size_t earlier = cursor.damage.size(); earlier <= kMostDamageNamed) {
        damage.push_back(DamageFact(file, begin, piece, earlier));
        cursor.damage.push_back(begin);
      }
      continue;
    }
    if (batch.has_saved_inputs()) {
      batch.mutable_saved_inputs()->set_path(file.path.parent_path() / batch.saved_inputs().path());
    }
    stream.Write(batch);
    cursor.time_us = std::max(cursor.time_us, batch.time_us());
    cursor.state = stream.state();
  }
}

}  // namespace

bool IsGone(const v1::Trainer& trainer, const Cursor& cursor) {
  static const std::string kPidSpace = OwnPidSpace();
  const bool is_here = !kPidSpace.empty() && trainer.pid_space() == kPidSpace && trainer.pid() > 0;
  if (is_here && kill(trainer.pid(), 0) != 0 && errno == ESRCH) return true;
  return cursor.time_us < NowInMicroseconds() - kMicrosecondsUntilGone;
}

absl::StatusOr<std::unique_ptr<Replayer>> Replayer::Open(const store::Location& location) {
  std::unique_ptr<Replayer> replayer(new Replayer(location));
  HP_ASSIGN_OR_RETURN(replayer->engine_, Engine::Create({.device = Device::kCpu}));
  const auto check = std::bind_front(&diagnosis::Checker::Check, &replayer->checker_);
  HP_ASSIGN_OR_RETURN(replayer->writer_, store::Writer::Open(location, {.before_commit = check}));
  HP_ASSIGN_OR_RETURN(replayer->trainers_, native::TrainerRegistry::Create("", *replayer->writer_));
  return replayer;
}

absl::Status Replayer::Replay(const RankFile& file, Cursor& cursor, std::string& memory) {
  HP_ASSIGN_OR_RETURN(const auto admitted, trainers_->Admit(*file.trainer));
  if (!checker_.Resume(*admitted, memory)) cursor = {};
  const int64_t start_us = file.trainer->start_time_us();
  cursor.time_us = std::max(cursor.time_us, start_us);
  const auto attempt_as_of = [&](int64_t time_us) {
    auto attempt = std::make_shared<Attempt>(*admitted);
    attempt->written_us = {start_us, time_us};
    return attempt;
  };

  native::Stream stream({*engine_, *writer_, *trainers_, debugger_}, attempt_as_of(cursor.time_us));
  std::vector<Fact> facts;
  const absl::Status status = ReadFrames(file, stream, cursor, facts);
  if (!status.ok()) {
    facts.push_back({std::string(Fact::kBlindSpot),
                     fmt::format("the rest of {} is left out: {}", file.path.string(),
                                 std::string(status.message()))});
  }
  // A trainer that has just closed has a longer file than the one that we read.
  std::error_code error;
  if (cursor.state == TrainerState::kRunning && IsGone(*file.trainer, cursor) &&
      std::filesystem::file_size(file.path, error) == file.size) {
    cursor.state = TrainerState::kStopped;
    cursor.time_us = std::min(cursor.time_us, INT64_MAX - 1) + 1;  // Readers look for a new time.
  }
  facts.push_back(ToFact(cursor.state));
  // Rules write their findings with the old time, which must not overwrite the new one.
  writer_->CommitAndWait();
  const auto attempt = attempt_as_of(cursor.time_us);
  for (Fact& fact : facts) writer_->Write(attempt, std::move(fact));
  writer_->CommitAndWait();
  memory = checker_.Suspend(*admitted);
  return cannot_write() ? absl::DataLossError("the store cannot write") : status;
}

absl::Status Replayer::Close() {
  writer_->Close();
  if (!cannot_write() && writer_->counts().unsent_bytes == 0) return absl::OkStatus();
  return absl::DataLossError("the store could not take everything; try again when it can");
}

}  // namespace healthpill::files

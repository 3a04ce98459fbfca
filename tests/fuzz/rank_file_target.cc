// The reader of a rank's file.
#include <zlib.h>

#include <sstream>

#include "absl/strings/str_split.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/files/contents.h"
#include "service/ingest/files/frames.h"
#include "service/ingest/native/tensor.h"
#include "service/model/cause.h"
#include "tests/fuzz/target.h"

namespace healthpill::fuzz {
namespace {

constexpr std::string_view kBetweenFrames = "\xff\xfe";

std::string Word(size_t number) {
  const auto word = static_cast<uint32_t>(number);
  return {reinterpret_cast<const char*>(&word), sizeof word};
}

std::string CrcOf(const std::string& bytes) {
  return Word(crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

std::string Sealed(const std::string& sizes) {
  return "\x89HP\1" + sizes + CrcOf("\x89HP\1" + sizes);
}

std::string FrameOf(const std::string& message) {
  uLongf size = compressBound(message.size());
  std::string payload(size, '\0');
  compress2(reinterpret_cast<Bytef*>(payload.data()), &size,
            reinterpret_cast<const Bytef*>(message.data()), message.size(), 0);
  payload.resize(size);
  return Sealed(Word(size) + Word(message.size()) + CrcOf(payload)) + payload;
}

// What the stream makes of a batch must be safe for the rules, which check none of this again.
void Translate(const v1::Batch& batch) {
  for (const v1::Step& step : batch.steps()) {
    for (const v1::Tensor& tensor : step.tensors()) {
      const absl::StatusOr<Record> record = native::ToRecord(tensor);
      const Pill* pill = record.ok() ? std::get_if<Pill>(&record->summary) : nullptr;
      if (pill == nullptr) continue;
      Require(record->tensor.size() <= kMaxNameBytes, "a name is within its limit");
      Require(pill->finite() + pill->nonfinite() == pill->count, "a pill's counts add up");
    }
  }
  for (const v1::Probe& sent : batch.probes()) {
    for (const Record& tensor : native::ToProbe(sent).value_or(Probe()).tensors) {
      Require(std::holds_alternative<Pill>(tensor.summary) && tensor.shape && tensor.dtype,
              "a probe's tensors are whole");
    }
  }
  for (const v1::Cause& cause : batch.causes()) {
    Require(ToCause(ToFact(native::ToCause(cause))).has_value(), "a cause can be read back");
  }
}

// A fuzzer cannot guess checksums, so the input's parts are framed for it. But after '!' a part is
// written as it is, and after '#' it is a header's sizes, which can claim anything.
void CheckRankFile(const std::string& input) {
  std::string bytes;
  int sound_frames = 0;
  bool can_mislead = false;
  const std::vector<std::string> parts = absl::StrSplit(input, std::string(kBetweenFrames));
  for (const std::string& part : parts) {
    if (part.starts_with('!') || part.starts_with('#')) {
      bytes += part[0] == '!' ? part.substr(1) : Sealed(part.substr(1, 12));
      can_mislead |= part[0] == '#' || part.find("\x89HP") != std::string::npos;
      continue;
    }
    v1::Batch batch;
    sound_frames += batch.ParseFromString(part) ? 1 : 0;
    bytes += FrameOf(part);
  }

  std::istringstream file(bytes);
  files::FrameReader reader(file, bytes.size());
  v1::Batch batch;
  for (uint64_t offset = 0;;) {
    const absl::StatusOr<files::Piece> piece = reader.Read(offset, batch);
    if (!piece.ok() || piece->kind == files::Piece::Kind::kTail) break;
    Require(offset < piece->end && piece->end <= bytes.size(),
            "the reader moves on, within the file");
    offset = piece->end;
    if (piece->kind != files::Piece::Kind::kBatch) continue;
    --sound_frames;
    Translate(batch);
  }
  Require(sound_frames == 0 || can_mislead, "junk costs no sound frame");

  uint64_t end = 0;
  for (const v1::Section& section : files::ReadContents(reader)) {
    Require(
        end <= section.begin() && section.begin() < section.end() && section.end() <= bytes.size(),
        "sections follow each other, within the file");
    end = section.end();
  }
}

std::string SeedBatch() {
  v1::Batch batch;
  batch.mutable_trainer()->set_run("r");
  v1::Tensor& tensor = *batch.add_steps()->add_tensors();
  tensor.set_name("x");
  tensor.set_dtype("float32");
  tensor.add_shape(2);
  tensor.mutable_pill()->set_zero(2);
  v1::Probe& probe = *batch.add_probes();
  probe.set_kind(v1::PROBE_KIND_LOSS);
  *probe.add_tensors() = tensor;
  *batch.add_causes()->mutable_output() = tensor;
  batch.mutable_contents()->add_sections()->set_end(20);
  return batch.SerializeAsString();
}

}  // namespace

Target RankFileTarget() {
  const std::string batch = SeedBatch();
  const std::string between(kBetweenFrames);
  return {CheckRankFile,
          {batch, batch + between + "!junk" + between + batch,
           "#" + Word(3) + Word(1 << 30) + Word(0) + between + batch},
          /*is_protobuf=*/true};
}

}  // namespace healthpill::fuzz

#include "service/ingest/files/decoder.h"

#include <fmt/format.h>

#include <utility>

namespace healthpill::files {
namespace {

constexpr size_t kMostDamageNamed = 8;

// For the tensors that a file has as data. It is never destroyed, since threads may outlive main.
Engine& CpuEngine() {
  static Engine& engine = *Engine::Create({.device = Device::kCpu}).value().release();
  return engine;
}

Fact BlindSpot(std::string sentence) {
  return {std::string(Fact::kBlindSpot), std::move(sentence)};
}

}  // namespace

Decoder::Decoder(const RankFile& file, std::function<void(Entry)> take)
    : file_(file),
      take_(std::move(take)),
      opened_(file.path),
      frames_(opened_.stream, opened_.version.size),
      translator_(CpuEngine(), {take_}) {}

uint64_t Decoder::Decode(ByteRange range, const Visitor& visit) {
  v1::Batch batch;
  uint64_t offset = range.begin;
  while (offset < range.end) {
    const absl::StatusOr<Piece> piece =
        opened_.status.ok() ? frames_.Read(offset, batch) : opened_.status;
    if (!piece.ok()) {
      status_ = piece.status();
      take_(BlindSpot(fmt::format("the rest of {} is left out: {}", file_.path.string(),
                                  std::string(status_.message()))));
      break;
    }
    if (piece->kind == Piece::Kind::kTail) break;
    if (piece->kind == Piece::Kind::kBatch &&
        (!batch.has_trainer() || batch.trainer().id() == file_.trainer->id())) {
      if (batch.has_saved_inputs()) {
        v1::SavedInputs& saved = *batch.mutable_saved_inputs();
        for (std::string* path : {saved.mutable_path(), saved.mutable_unit_path()}) {
          if (!path->empty()) *path = file_.path.parent_path() / *path;
        }
      }
      visit(batch, offset, *piece);
      if (offset == range.begin)
        *batch.mutable_trainer() = *file_.trainer;  // Its frame may be lost.
      translator_.Translate(batch);
    } else {
      NoteDamage(offset, *piece);
    }
    offset = piece->end;
  }
  return offset;
}

void Decoder::NoteDamage(uint64_t offset, const Piece& piece) {
  damage_.push_back(offset);
  const std::string path = file_.path.string();
  const std::string fault = piece.kind == Piece::Kind::kTooLarge
                                ? fmt::format("is past a batch's limits of {} bytes and {} parts",
                                              kMaxMessageBytes, kMaxBatchParts)
                                : "is damaged";
  take_(BlindSpot(damage_.size() <= kMostDamageNamed
                      ? fmt::format("{} {} from byte {} to byte {}, and what it held there is lost",
                                    path, fault, offset, piece.end)
                      : fmt::format("{} is damaged in yet more places", path)));
}

}  // namespace healthpill::files

// Reads the frames of a rank's file as a store's entries.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "service/ingest/files/folder.h"
#include "service/ingest/files/frames.h"
#include "service/ingest/native/translator.h"

namespace healthpill::files {

// A stretch of a file, from the start of one frame to the end of another.
struct ByteRange {
  uint64_t begin = 0;
  uint64_t end = UINT64_MAX;
};

// For one thread at a time.
class Decoder {
 public:
  // Sees each batch before its entries are made, and may take things out of it.
  using Visitor = std::function<void(v1::Batch& batch, uint64_t offset, const Piece& frame)>;

  // `take` gets the entries, among them a blind spot for whatever cannot be read. The file must
  // outlive the decoder.
  Decoder(const RankFile& file, std::function<void(Entry)> take);

  const FileVersion& version() const { return opened_.version; }
  FrameReader& frames() { return frames_; }

  // Decodes the frames that begin in the range, and returns where the next begins.
  uint64_t Decode(ByteRange range, const Visitor& visit);

  // Where each stretch of damage has begun.
  const std::vector<uint64_t>& damage() const { return damage_; }

  // Why the rest of a range was left out, if it was.
  const absl::Status& status() const { return status_; }

 private:
  void NoteDamage(uint64_t offset, const Piece& piece);

  const RankFile& file_;
  const std::function<void(Entry)> take_;
  OpenFile opened_;
  FrameReader frames_;
  native::Translator translator_;
  std::vector<uint64_t> damage_;
  absl::Status status_;
};

}  // namespace healthpill::files

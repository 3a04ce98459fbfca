// Reads the frames of a rank's file. docs/files.md has the format.
#pragma once

#include <cstdint>
#include <istream>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace healthpill::v1 {
class Batch;
}

namespace healthpill::files {

// A stretch of a file.
struct Piece {
  enum class Kind {
    kBatch,
    kDamage,
    kTooLarge,  // A sound frame that is past the limits of a batch.
    kTail,      // No more than a frame that was cut short, or that is still being written.
  };

  Kind kind;
  uint64_t end;           // Where the next piece begins. A tail ends where it begins.
  uint32_t checksum = 0;  // Of a batch.
};

class FrameReader {
 public:
  // Reads no further than `size`. The stream must outlive the reader.
  FrameReader(std::istream& file, uint64_t size) : file_(file), size_(size) {}

  // Fills in `batch` for a kBatch. Fails for an I/O error, and for a later version of the format.
  absl::StatusOr<Piece> Read(uint64_t offset, v1::Batch& batch);

  // Fills in the last batch that can be read, and gives its offset. Nothing if there is none.
  absl::StatusOr<std::optional<uint64_t>> ReadLast(v1::Batch& batch);

 private:
  absl::Status Load(uint64_t offset, uint64_t size);
  absl::StatusOr<Piece> SkipToNextHeader(uint64_t offset);

  std::istream& file_;
  const uint64_t size_;
  std::string bytes_;  // Of the last Load.
  std::string message_;
};

}  // namespace healthpill::files

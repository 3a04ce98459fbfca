// Lays shipments out as the frames of a rank's file, in sections, with the contents that let a
// reader skip those. docs/files.md has the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "service/recorder/link.h"
#include "service/recorder/section.h"

namespace healthpill::recorder {

// For one thread at a time. The bytes that it gives must all be written, in their order.
class FileLayout {
 public:
  explicit FileLayout(const Trainer& trainer);

  // The first bytes of the file.
  std::string Begin();

  // The next.
  std::string Append(const Shipment& shipment);

  // After an Append has thrown, offsets may be wrong. Readers will then decode the whole file.
  void StopListing();

  // What is to be written over the status, which lies at that offset.
  static std::string StatusFrame(LastWord word, const std::vector<std::string>& losses);
  int64_t status_offset() const { return status_offset_; }

 private:
  // One frame of contents. Two that list as many sections are merged into the next, as the digits
  // of a binary counter are, so a reader follows only a few of them to the file's start.
  struct Contents {
    std::string encoded;
    int64_t sections = 1;
    int64_t offset = 0;
  };

  void AddFrame(const std::string& batch, bool has_notes, std::string& bytes);
  void EndSectionIfFull(std::string& bytes);
  bool List(const Part& part);
  bool IsNew(size_t tensor_hash);

  const std::string introduction_;
  bool is_listing_ = true;
  int64_t size_ = 0;
  int64_t status_offset_ = 0;
  Section section_;  // That is being filled. It has a range for each part.
  std::vector<Contents> contents_;
  absl::flat_hash_set<size_t> tensors_;  // Their hashes.
};

}  // namespace healthpill::recorder

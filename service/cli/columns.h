// The rows of `pills` in a form that NumPy takes without parsing. It is private to
// `healthpill.read`.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "service/model/record.h"

namespace healthpill::cli {

// Writes blocks. Each has the sizes in bytes of its two parts, then a JSON list of the labels that
// are new, and then a fixed row of numbers for each record.
class ColumnWriter {
 public:
  explicit ColumnWriter(std::ostream& out) : out_(out) {}

  void Write(const Attempt& attempt, const Step& step, const std::vector<Record>& records);
  void Flush();

 private:
  int64_t LabelOf(const Attempt& attempt, const Record& record);

  std::ostream& out_;
  absl::flat_hash_map<std::string, int64_t> indices_;  // By all the fields of a label.
  std::string key_;                                    // Reused, to spare an allocation.
  std::string labels_;  // Of the block that has yet to be written, as are the rows.
  std::string rows_;
};

}  // namespace healthpill::cli

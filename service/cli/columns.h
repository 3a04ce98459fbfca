// The rows of `pills` in a form that NumPy takes without parsing. It is private to
// `healthpill.read`.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "service/model/record.h"

namespace healthpill::cli {

// Writes a fixed row of numbers for each record. Last come the rows' labels, as a list in JSON, and
// that list's length in bytes.
class ColumnWriter {
 public:
  explicit ColumnWriter(std::ostream& out) : out_(out) {}

  void Write(const Attempt& attempt, const Step& step, const std::vector<Record>& records);
  void Finish();

 private:
  // Run, device, tensor, role, dtype, and whether it has a shape, and that.
  using Label = std::tuple<std::string, std::string, std::string, Role, int, bool, Shape>;

  int64_t LabelOf(const Attempt& attempt, const Record& record);

  std::ostream& out_;
  absl::flat_hash_map<Label, int64_t> indices_;
  std::string labels_;
};

}  // namespace healthpill::cli

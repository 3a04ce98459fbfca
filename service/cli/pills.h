// `healthpill pills`
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "service/cli/terminal.h"
#include "service/store/store.h"

namespace healthpill::cli {

struct PillsOptions {
  enum class Format { kTable, kJsonl, kCsv, kColumns };

  store::Location store;
  std::string run;  // Empty for all.
  std::optional<int64_t> attempt;
  std::optional<int64_t> rank;
  store::RecordFilter filter;
  bool merge_shards = false;
  Format format = Format::kTable;
};

absl::Status PrintPills(const PillsOptions& options, Terminal terminal);

}  // namespace healthpill::cli

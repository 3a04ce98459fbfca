#include "service/cli/rows.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_replace.h"
#include "service/cli/text.h"
#include "service/store/json.h"

namespace healthpill::cli {
namespace {

// A spreadsheet would run a cell that begins like a formula, and may first strip its spaces.
std::string CsvText(std::string_view raw) {
  std::string text = Printable(raw);
  const size_t first = text.find_first_not_of(' ');
  if (first != std::string::npos && text.find_first_of("=+-@") == first) text.insert(0, "'");
  if (text.find_first_of(",\"") == std::string::npos) return text;
  return fmt::format("\"{}\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}));
}

std::string Columns(std::string_view bar, std::string_view min, std::string_view max,
                    std::string_view mean, std::string_view deviation) {
  return fmt::format("{} {:>10} {:>10} {:>10} {:>10}", bar, min, max, mean, deviation);
}

std::string Padded(std::string_view text) { return fmt::format("{:{}}", text, kBarCells); }

}  // namespace

std::string CsvHeader() {
  const Json row = ToJson({}, {}, {});
  std::vector<std::string> names;
  for (const auto& field : row.items()) names.push_back(field.key());
  return fmt::to_string(fmt::join(names, ","));
}

std::string CsvRow(const Attempt& attempt, const Step& step, const Record& record) {
  const Json row = ToJson(attempt, step, record);
  std::vector<std::string> cells;
  for (const auto& field : row.items()) {
    const Json& value = field.value();
    const bool users_text =
        field.key() == "run" || field.key() == "device" || field.key() == "tensor";
    const std::string text = value.is_null()     ? ""
                             : value.is_string() ? value.get<std::string>()
                                                 : value.dump();
    cells.push_back(users_text || value.is_array() ? CsvText(text) : text);
  }
  return fmt::to_string(fmt::join(cells, ","));
}

std::string SummaryHeader() { return Columns(Padded("pill"), "min", "max", "mean", "deviation"); }

std::string SummaryColumns(const Summary& summary, bool colour) {
  const auto* pill = std::get_if<Pill>(&summary);
  if (pill == nullptr) {
    return Columns(Padded(std::holds_alternative<NanCount>(summary) ? "NaN count" : "no values"),
                   "", "", "", "");
  }
  if (pill->finite() == 0) return Columns(Bar(*pill, colour), "", "", "", "");
  return Columns(Bar(*pill, colour), Number(pill->min), Number(pill->max), Number(pill->mean),
                 Number(std::sqrt(pill->variance)));
}

}  // namespace healthpill::cli

#include "service/cli/csv.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_replace.h"
#include "service/model/json.h"
#include "service/text/text.h"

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

}  // namespace healthpill::cli

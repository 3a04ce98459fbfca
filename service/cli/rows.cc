#include "service/cli/rows.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_replace.h"
#include "service/cli/text.h"

namespace healthpill::cli {
namespace {

using Json = nlohmann::ordered_json;

// A spreadsheet would run a cell that begins like a formula.
std::string CsvText(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, "'");
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  return fmt::format("\"{}\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}));
}

std::string Columns(std::string_view bar, std::string_view min, std::string_view max,
                    std::string_view mean, std::string_view deviation) {
  return fmt::format("{} {:>10} {:>10} {:>10} {:>10}", bar, min, max, mean, deviation);
}

std::string Padded(std::string_view text) { return fmt::format("{:{}}", text, kBarCells); }

}  // namespace

Json JsonNumber(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-Infinity" : "Infinity";
  return value;
}

Json ToJson(const Attempt& attempt, const Step& step, const Record& record) {
  Json row = Json::object();
  row["run"] = attempt.run;
  row["rank"] = attempt.rank;
  row["attempt"] = attempt.number;
  row["step"] = record.step;
  row["order"] = record.order;
  row["wall_time"] = static_cast<double>(record.wall_time_us) / 1e6;
  row["device"] = record.device;
  row["tensor"] = record.tensor;
  row["role"] = Name(record.role);
  row["dtype"] = record.dtype ? Json(Name(*record.dtype)) : Json();
  row["shape"] = record.shape ? Json(*record.shape) : Json();

  const auto* pill = std::get_if<Pill>(&record.summary);
  const auto count = [&](uint64_t Pill::* field) {
    return pill != nullptr ? Json(pill->*field) : Json();
  };
  const auto number = [&](double Pill::* field) {
    return pill != nullptr ? JsonNumber(pill->*field) : Json();
  };
  const auto* nan_count = std::get_if<NanCount>(&record.summary);
  row["count"] = count(&Pill::count);
  row["nan"] = nan_count != nullptr ? Json(nan_count->nan) : count(&Pill::nan);
  row["neg_inf"] = count(&Pill::neg_inf);
  row["negative"] = count(&Pill::negative);
  row["zero"] = count(&Pill::zero);
  row["positive"] = count(&Pill::positive);
  row["pos_inf"] = count(&Pill::pos_inf);
  row["min"] = number(&Pill::min);
  row["max"] = number(&Pill::max);
  row["mean"] = number(&Pill::mean);
  row["variance"] = number(&Pill::variance);
  row["iteration"] = step.iteration;
  row["global_step"] = step.global_step ? Json(*step.global_step) : Json();
  row["skipped"] = step.skipped ? Json(*step.skipped) : Json();
  row["shard"] = record.shard ? Json(record.shard->index) : Json();
  return row;
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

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

#include "service/text/text.h"

#include <fmt/color.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace healthpill {
namespace {

std::string Columns(std::string_view bar, std::string_view min, std::string_view max,
                    std::string_view mean, std::string_view deviation) {
  return fmt::format("{} {:>10} {:>10} {:>10} {:>10}", bar, min, max, mean, deviation);
}

std::string Padded(std::string_view text) { return fmt::format("{:{}}", text, kBarCells); }

}  // namespace

std::string Printable(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return absl::StrReplaceAll(quoted.substr(1, quoted.size() - 2), {{"\\\"", "\""}, {"\\\\", "\\"}});
}

std::string ShellWord(std::string_view text) {
  const auto plain = [](char letter) {
    return absl::ascii_isalnum(letter) ||
           std::string_view("/._-:").find(letter) != std::string_view::npos;
  };
  if (!text.empty() && std::all_of(text.begin(), text.end(), plain)) return std::string(text);
  return fmt::format("'{}'", absl::StrReplaceAll(Printable(text), {{"'", "'\\''"}}));
}

std::string Number(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-Inf" : "+Inf";
  return fmt::format("{:.4g}", value);
}

std::string Counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string TypeAndShape(const Record& record) {
  return fmt::format("{}{}", record.dtype ? Name(*record.dtype) : "",
                     record.shape ? fmt::format("[{}]", fmt::join(*record.shape, ",")) : "");
}

std::string NonFiniteCounts(const Summary& summary) {
  Pill pill;
  if (const auto* whole = std::get_if<Pill>(&summary)) pill = *whole;
  if (const auto* count = std::get_if<NanCount>(&summary)) pill.nan = count->nan;
  std::vector<std::string> counts;
  if (pill.nan > 0) counts.push_back(fmt::format("{} NaN", pill.nan));
  if (pill.neg_inf > 0) counts.push_back(fmt::format("{} -Inf", pill.neg_inf));
  if (pill.pos_inf > 0) counts.push_back(fmt::format("{} +Inf", pill.pos_inf));
  return fmt::to_string(fmt::join(counts, ", "));
}

std::string Sparkline(const std::vector<Record>& records) {
  constexpr std::array kCells = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (const Record& record : records) {
    if (Magnitude(record.summary) == 0) continue;
    low = std::min(low, std::log2(Magnitude(record.summary)));
    high = std::max(high, std::log2(Magnitude(record.summary)));
  }
  const double span = std::max(high - low, 2.0);  // So that a wobble looks like one.
  std::string line;
  for (const Record& record : records) {
    const double magnitude = Magnitude(record.summary);
    const Kinds kinds = NonFiniteKinds(record.summary);
    const bool bad =
        (kinds & ~NonFiniteKinds(records[0].summary)) != 0 || (kinds != 0 && magnitude == 0);
    line += bad ? "!"
                : kCells.at(magnitude == 0 ? 0
                                           : std::lround((std::log2(magnitude) - low) / span *
                                                         (kCells.size() - 1)));
  }
  return line;
}

void Sections::Add(std::string_view label, const std::vector<std::string>& lines) {
  constexpr size_t kMargin = 11;
  const fmt::text_style style = colour_ ? fmt::emphasis::bold : fmt::text_style();
  if (label.size() >= kMargin && !lines.empty())
    text_ += fmt::format(style, "{}", std::exchange(label, "")) + "\n";
  for (const std::string& line : lines) {
    text_ += fmt::format(style, "{:{}}", std::exchange(label, ""), kMargin);
    text_.append(line).append("\n");
  }
}

std::string Bar(const Pill& pill, bool colour) {
  using enum fmt::terminal_color;
  struct Kind {
    uint64_t count;
    char glyph;
    fmt::terminal_color background;
    int cells = count > 0 ? 1 : 0;
  };
  std::array<Kind, 6> kinds = {{{pill.nan, '!', bright_red},
                                {pill.neg_inf, '<', bright_yellow},
                                {pill.negative, '-', cyan},
                                {pill.zero, '0', white},
                                {pill.positive, '+', green},
                                {pill.pos_inf, '>', bright_magenta}}};
  int used = 0;
  for (const Kind& kind : kinds) used += kind.cells;
  if (used == 0) return fmt::format("{:{}}", "empty", kBarCells);

  // Each further cell goes to the kind that is shortest of its share.
  const auto shortfall = [&](const Kind& kind) {
    return kind.count > 0
               ? static_cast<double>(kind.count) /
                         static_cast<double>(pill.finite() + pill.nonfinite()) * kBarCells -
                     kind.cells
               : -kBarCells;
  };
  for (; used < kBarCells; ++used) {
    ++std::max_element(kinds.begin(), kinds.end(), [&](const Kind& a, const Kind& b) {
        return shortfall(a) < shortfall(b);
      })->cells;
  }
  std::string bar;
  for (const Kind& kind : kinds) {
    const std::string cells(kind.cells, kind.glyph);
    bar += colour && kind.cells > 0 ? fmt::format(fg(black) | bg(kind.background), "{}", cells)
                                    : cells;
  }
  return bar;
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

}  // namespace healthpill

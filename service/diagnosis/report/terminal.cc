#include "service/diagnosis/report/terminal.h"

#include <fmt/color.h>

#include "service/text/text.h"

namespace healthpill::diagnosis {

std::string ToText(const Line& line, bool colour) {
  std::string text;
  for (const Phrase& phrase : line) {
    text += phrase.summary ? SummaryColumns(*phrase.summary, colour) : Printable(phrase.text);
  }
  return text;
}

std::vector<std::string> ToText(const std::vector<Line>& lines, bool colour) {
  std::vector<std::string> texts;
  texts.reserve(lines.size());
  for (const Line& line : lines) texts.push_back(ToText(line, colour));
  return texts;
}

std::string ToText(const Diagnosis& diagnosis, bool colour) {
  using enum fmt::terminal_color;
  const Report report = MakeReport(diagnosis);
  Sections sections(colour);
  for (const Section& section : report.sections)
    sections.Add(section.label, ToText(section.lines, colour));
  const auto if_healthy = diagnosis.warnings.list.empty() ? green : yellow;
  const auto style =
      fmt::emphasis::bold | fg(diagnosis.verdict == Verdict::kHealthy ? if_healthy : red);
  return fmt::format(colour ? style : fmt::text_style(), "{}", Printable(report.headline)) +
         (report.sections.empty() ? "\n" : "\n\n") + sections.text();
}

}  // namespace healthpill::diagnosis

// A diagnosis in words. The terminal, the log and the page only lay these out.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "service/diagnosis/diagnosis.h"

namespace healthpill::diagnosis {

// A part of a line. The text may be a user's, and is not escaped.
struct Phrase {
  struct Link {
    Role role;
    int64_t rank;
    int64_t step;
  };

  Phrase(std::string words) : text(std::move(words)) {}  // NOLINT(google-explicit-constructor)
  Phrase(const char* words) : text(words) {}             // NOLINT(google-explicit-constructor)

  std::string text;
  std::optional<Link> link;        // If the text is a tensor's name.
  std::optional<Summary> summary;  // If the text is the columns of this, which may be coloured.
  bool is_detail = false;          // If the line reads well without it.
};

using Line = std::vector<Phrase>;

struct Section {
  std::string id;  // For programs.
  std::string label;
  std::vector<Line> lines;  // At least one.
};

struct Report {
  std::string headline;
  std::vector<Section> sections;

  // No lines, no section.
  void Add(const char* id, const char* label, std::vector<Line> lines) {
    if (!lines.empty()) sections.push_back({id, label, std::move(lines)});
  }
};

Report MakeReport(const Diagnosis& diagnosis);

Line WarningLine(const Warning& warning);

// "train.py:23", and below it the line's text if that is known.
std::vector<Line> SourceLines(const SourceLine& source);

// A line for each way in which records were lost or removed.
std::vector<Line> MissingDataLines(const Drops& drops, const Gap& gap, int64_t thinned_steps);

std::span<const FailedAttempt> FailedAttemptsToShow(const Diagnosis& diagnosis);

}  // namespace healthpill::diagnosis

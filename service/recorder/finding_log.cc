#include "service/recorder/finding_log.h"

#include <utility>

namespace healthpill::recorder {
namespace {

constexpr size_t kMostEnded = 1024;

}  // namespace

bool FindingLog::Note(const Finding& finding) {
  const Key key(finding.found_step, finding.kind, finding.tensor, finding.role);
  Logged& logged = findings_[key];
  const bool confirms = finding.is_confirmed && !logged.finding.is_confirmed;
  if (finding.last_step && !finding.is_confirmed && !logged.was_taken) {
    findings_.erase(key);
    changed_.erase(key);
    return false;
  }
  logged.finding = finding;
  changed_.insert(key);
  has_news_ |= confirms || finding.last_step.has_value();
  return confirms;
}

std::vector<Finding> FindingLog::TakeChanges() {
  has_news_ = false;
  std::vector<Finding> changes;
  for (const Key& key : std::exchange(changed_, {})) {
    Logged& logged = findings_.at(key);
    logged.was_taken = true;
    changes.push_back(logged.finding);
    if (logged.finding.last_step) ended_in_flight_.push_back(key);
  }
  return changes;
}

void FindingLog::NoteStored() {
  const auto forget = [&](const Key& key) {
    if (!changed_.contains(key)) findings_.erase(key);
  };
  for (const Key& key : std::exchange(ended_in_flight_, {})) {
    if (findings_.at(key).finding.is_confirmed) {
      ended_.insert(key);
    } else {
      forget(key);
    }
  }
  while (ended_.size() > kMostEnded) forget(ended_.extract(ended_.begin()).value());
}

void FindingLog::SendAgain() {
  ended_in_flight_.clear();
  for (const auto& [key, logged] : findings_) changed_.insert(key);
  has_news_ = has_changes();
}

std::vector<Finding> FindingLog::All() const {
  std::vector<Finding> all;
  all.reserve(findings_.size());
  for (const auto& [key, logged] : findings_) all.push_back(logged.finding);
  return all;
}

}  // namespace healthpill::recorder

// The findings of a trainer's rules, and which of their changes are still to be sent.
//
// A finding that is confirmed, or that ends after it was sent, is news. Other changes come in any
// number, so they wait for a step that is sent whole, and only the latest of each is sent.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "service/model/record.h"

namespace healthpill::recorder {

// For one thread at a time.
class FindingLog {
 public:
  // Returns whether this confirms the finding.
  bool Note(const Finding& finding);

  bool has_news() const { return has_news_; }
  bool has_changes() const { return !changed_.empty(); }

  // Until they are stored, or if the other end may have lost them, SendAgain brings them back.
  std::vector<Finding> TakeChanges();
  void NoteStored();
  void SendAgain();

  // Those that last, and the latest of those that were confirmed and have ended.
  std::vector<Finding> All() const;

 private:
  using Key = std::tuple<int64_t, std::string, std::string, Role>;  // The oldest comes first.

  struct Logged {
    Finding finding;
    bool was_taken = false;
  };

  std::map<Key, Logged> findings_;
  std::set<Key> changed_;
  std::vector<Key> ended_in_flight_;
  std::set<Key> ended_;  // That are confirmed and stored.
  bool has_news_ = false;
};

}  // namespace healthpill::recorder

// Runs the rules on records as they are stored, so that they see every step of every rank.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "service/model/record.h"
#include "service/store/store.h"

namespace healthpill::diagnosis {

class AttemptChecker;

// Thread-safe.
class Checker {
 public:
  // With the store that the entries go to, the rules of a trainer that resumes are first shown what
  // it had done before. That is not done with ClickHouse, which may keep the writer waiting.
  explicit Checker(std::optional<store::Location> store = std::nullopt);
  ~Checker();

  // Takes each group of entries in turn, and appends the findings that began, changed or ended in
  // it.
  void Check(std::vector<Item>& items);

  // Forgets an attempt, and returns what its rules remembered.
  std::string Suspend(const Attempt& attempt);

  // Goes on from there, perhaps in another process of the same build. False if `memory` is cut
  // short.
  bool Resume(const Attempt& attempt, std::string_view memory);

 private:
  struct Followed {
    std::unique_ptr<AttemptChecker> checker;
    int64_t last_entry = 0;
  };

  using Key = std::tuple<std::string, int64_t, int64_t>;  // Run, rank and number.

  const std::optional<store::Location> store_;
  std::mutex mutex_;
  std::map<Key, Followed> attempts_;  // Guarded by mutex_.
  int64_t entries_ = 0;               // Guarded by mutex_.
};

// The Check of a new Checker.
std::function<void(std::vector<Item>&)> CheckRules(
    std::optional<store::Location> store = std::nullopt);

}  // namespace healthpill::diagnosis

// Runs the rules on records as they are stored, so that they see every step of every rank.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "service/model/record.h"
#include "service/store/store.h"

namespace healthpill::diagnosis {

// A thread-safe function that takes each group of entries in turn, and appends the findings that
// began, changed or ended in it. It passes over the trainers that run the rules themselves.
//
// With the store that the entries go to, the rules of a trainer that resumes are first shown what
// it had done before. That is not done with ClickHouse, which may keep the writer waiting.
std::function<void(std::vector<Item>&)> CheckRules(
    std::optional<store::Location> store = std::nullopt);

}  // namespace healthpill::diagnosis

// Tells a record that is new from one that is sent again, without keeping the records.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "service/store/columns.h"

namespace healthpill::store::clickhouse {

// The orders that one step has had, as the first and last of each stretch, in ascending order.
class Orders {
 public:
  explicit Orders(const std::string& text) : ends_(DecodeShape(text)) {}

  std::string Encode() const { return EncodeShape(ends_); }

  // Whether it is new.
  bool Insert(int64_t order) {
    auto next = std::ranges::lower_bound(ends_, order);
    if ((next - ends_.begin()) % 2 == 1 || (next != ends_.end() && *next == order)) return false;
    const bool extends_earlier = next != ends_.begin() && *(next - 1) == order - 1;
    const bool extends_later = next != ends_.end() && *next == order + 1;
    if (extends_earlier && extends_later) {
      ends_.erase(next - 1, next + 1);
    } else if (extends_earlier || extends_later) {
      *(extends_earlier ? next - 1 : next) = order;
    } else {
      ends_.insert(next, 2, order);
    }
    return true;
  }

 private:
  std::vector<int64_t> ends_;
};

}  // namespace healthpill::store::clickhouse

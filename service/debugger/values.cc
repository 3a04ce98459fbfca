#include "service/debugger/values.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "service/model/name_pattern.h"

namespace healthpill::debugger {
namespace {

constexpr size_t kOverheadBytes = 512;  // Of a value's record.

// The higher the better; 0 if it is another tensor.
int Likeness(const std::string& typed, const std::string& name) {
  const std::string node(WithoutSlot(name));
  const bool slot_is_implied = name == node + ":0";
  if (typed == name) return 3;
  if (typed == node && slot_is_implied) return 2;
  return absl::EqualsIgnoreCase(typed, name) ||
                 (slot_is_implied && absl::EqualsIgnoreCase(typed, node))
             ? 1
             : 0;
}

bool Fits(const Values::Query& query, const KeptValue& kept) {
  const auto is = [](const auto& wanted, const auto& actual) {
    return !wanted || *wanted == actual;
  };
  return is(query.run, kept.attempt->run) && is(query.rank, kept.attempt->rank) &&
         is(query.step, kept.record.step) && is(query.order, kept.record.order) &&
         is(query.role, kept.record.role);
}

}  // namespace

Buffer::Buffer(size_t size, std::shared_ptr<std::atomic<size_t>> used)
    : size_(size), used_(std::move(used)) {
  bytes_.reserve(size);
  *used_ += size_ + kOverheadBytes;
}

Buffer::~Buffer() { *used_ -= size_ + kOverheadBytes; }

void Buffer::Append(SliceReader bytes) {
  while (!bytes.empty()) {
    const Slice piece = bytes.Next();
    bytes_.insert(bytes_.end(), piece.begin(), piece.end());
  }
}

std::shared_ptr<Buffer> Values::Reserve(const std::string& tensor, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const size_t needed = bytes + kOverheadBytes;
  for (size_t shelf = 0; shelf < kShelves && needed <= budget_; ++shelf) {
    std::deque<KeptValue>& values = shelves_[shelf];
    // A first bad value gives way only to make room at all, and then the newest does.
    for (auto left = std::ssize(values); left > 0 && *used_ + needed > budget_; --left) {
      KeptValue next = std::move(shelf == kFirstBad ? values.back() : values.front());
      shelf == kFirstBad ? values.pop_back() : values.pop_front();
      if (next.buffer.use_count() > 1) {  // A trainer is paused at it.
        shelf == kFirstBad ? values.push_front(std::move(next)) : values.push_back(std::move(next));
      } else if (shelf != kUnasked) {
        WarnOnce("older ones are let go");
        ++evicted_;
      }
    }
  }
  if (needed <= budget_ && *used_ + needed <= budget_)
    return std::make_shared<Buffer>(bytes, used_);
  WarnOnce(fmt::format("{:?}, of {} bytes, is not kept", tensor, bytes));
  ++refused_;
  return nullptr;
}

void Values::Keep(std::shared_ptr<const Attempt> attempt, Record record,
                  std::shared_ptr<const Buffer> buffer, bool asked) {
  if (!buffer || !buffer->is_full()) return;
  const std::scoped_lock lock(mutex_);
  Shelf shelf = asked ? kAsked : kUnasked;
  if (asked && HasNonFinite(record.summary) &&
      have_been_bad_.emplace(attempt->run, attempt->rank, attempt->number, record.tensor).second) {
    shelf = kFirstBad;
  }
  shelves_[shelf].push_back({std::move(attempt), std::move(record), std::move(buffer), ++serial_});
}

absl::StatusOr<KeptValue> Values::Find(const Query& query) const {
  const std::string typed(absl::StripAsciiWhitespace(query.tensor));
  const std::scoped_lock lock(mutex_);
  const KeptValue* best = nullptr;
  std::pair<int, int64_t> best_score;
  std::set<std::string> alike;
  for (const std::deque<KeptValue>& shelf : shelves_) {
    for (const KeptValue& kept : shelf) {
      const std::pair score(Fits(query, kept) ? Likeness(typed, kept.record.tensor) : 0,
                            kept.serial);
      if (score.first == 1) alike.insert(kept.record.tensor);
      if (score.first > 0 && score > best_score)
        std::tie(best, best_score) = std::pair(&kept, score);
    }
  }
  if (best_score.first == 1 && alike.size() > 1) {
    return absl::InvalidArgumentError(
        fmt::format("{:?} could be any of {}", typed, fmt::join(alike, ", ")));
  }
  if (best != nullptr) return *best;
  const std::string budget =
      evicted_ + refused_ == 0
          ? ""
          : fmt::format("; {} values found no room in --keep_bytes, which is {}",
                        evicted_ + refused_, budget_);
  return absl::NotFoundError(
      fmt::format("no such value of {:?} is kept: values are kept for tensors that match --keep, "
                  "and while a trainer "
                  "can pause, if they hold numbers and are sent whole{}",
                  typed, budget));
}

std::vector<KeptValue> Values::List(size_t most) const {
  const std::scoped_lock lock(mutex_);
  std::vector<KeptValue> newest;
  for (const std::deque<KeptValue>& shelf : shelves_) {
    newest.insert(newest.end(), shelf.end() - std::min(most, shelf.size()), shelf.end());
  }
  std::ranges::sort(newest, std::greater(), &KeptValue::serial);
  newest.resize(std::min(most, newest.size()));
  return newest;
}

Values::Usage Values::usage() const {
  const std::scoped_lock lock(mutex_);
  return {budget_, *used_, evicted_, refused_};
}

void Values::WarnOnce(const std::string& what) {
  if (evicted_ + refused_ > 0) return;
  spdlog::warn("the kept values are at their budget of {} bytes, so {}; --keep_bytes raises it",
               budget_, what);
}

}  // namespace healthpill::debugger

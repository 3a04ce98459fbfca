#include "service/recorder/outline.h"

#include <algorithm>
#include <utility>

namespace healthpill::recorder {

void BatchLog::Add(std::string batch) {
  const std::scoped_lock lock(mutex_);
  batches_.push_back(std::move(batch));
}

bool BatchLog::Update(const std::string& key, std::string batch) {
  const std::scoped_lock lock(mutex_);
  const auto [latest, is_new] = latest_.try_emplace(key);
  if (!is_new && batches_[latest->second] == batch) return false;
  latest->second = batches_.size();
  batches_.push_back(std::move(batch));
  return true;
}

void BatchLog::Supersede(const std::string& key, std::string batch) {
  const std::scoped_lock lock(mutex_);
  const auto [latest, is_new] = to_supersede_.try_emplace(key);
  if (is_new || latest->second < first_unread_) {
    latest->second = batches_.size();
    batches_.emplace_back();
  }
  batches_[latest->second] = std::move(batch);
}

std::string BatchLog::Read(size_t& next) const {
  const std::scoped_lock lock(mutex_);
  std::string joined;
  const size_t end = std::min(batches_.size(), next + kMostInABatch);
  for (; next < end; ++next) joined += batches_[next];
  first_unread_ = std::max(first_unread_, next);
  return joined;
}

size_t BatchLog::size() const {
  const std::scoped_lock lock(mutex_);
  return batches_.size();
}

}  // namespace healthpill::recorder

#include "service/recorder/ops/tape.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"

namespace healthpill::recorder {
namespace {

template <class Visit>
void ForEachOperand(const Value& value, Visit visit) {
  if (!value.operands) return;
  for (const Argument& operand : *value.operands) {
    if (operand.value != nullptr) visit(operand.value);
  }
}

bool IsReleased(const Value& value) { return !value.operands && value.tensor == nullptr; }

// Whether the derivative of one of its last few ops multiplies by a tensor.
bool MayReachGradients(const Value& value) {
  constexpr size_t kMostSearched = 16;
  absl::InlinedVector<const Value*, kMostSearched> found = {&value};
  for (size_t i = 0; i < std::min(found.size(), kMostSearched); ++i) {
    const Value& each = *found[i];
    if (!each.operands) continue;
    const bool is_by_number = each.Is(op::kMultiplies) &&
                              std::ranges::count(*each.operands, nullptr, &Argument::value) > 0;
    if (each.Is(op::kCarries) && each.has_gradient && !is_by_number) return true;
    ForEachOperand(each, [&](const ValuePtr& operand) { found.push_back(operand.get()); });
  }
  return false;
}

bool ShowsAllOf(const Value& view, const Value& whole) {
  return view.Is(op::kMoves) && view.tensor != nullptr &&
         view.tensor->storage == whole.tensor->storage && view.tensor->bytes == whole.tensor->bytes;
}

}  // namespace

void Tape::EnterModel(bool is_training) {
  is_training_ = is_training;
  is_in_model_ = true;
  is_in_update = false;
  model_start_ = numbers_;
  ungated_bytes_ = 0;
}

void Tape::Exit() {
  is_in_model_ = is_training_ = false;
  model_start_ = 0;
}

ValuePtr Tape::Add(Computation computation, std::optional<Arguments> operands,
                   std::unique_ptr<HeldTensor> tensor) {
  computation.number = NextNumber();
  auto value = std::make_shared<Value>(std::move(computation), std::move(operands));
  ForEachOperand(*value, [](const ValuePtr& operand) { ++operand->users; });
  Hold(value, std::move(tensor));
  has_gradients_ |= value->has_gradient;
  const bool is_models = is_in_model_ || (has_gradients_ && !is_in_update);
  const size_t most_values = is_models ? limits.values_in_model : limits.values_outside;
  if (entries_.size() > most_values) DropOldest(entries_.size() - most_values / 2);
  const uint64_t most_bytes = is_models ? limits.bytes_in_model : limits.bytes_outside;
  if (held_bytes_ > most_bytes) WeakenLargest(*value, most_bytes);
  return value;
}

void Tape::HoldAgain(const ValuePtr& value, std::unique_ptr<HeldTensor> tensor) {
  LetGo(*value);
  Hold(value, std::move(tensor));
}

void Tape::Hold(const ValuePtr& value, std::unique_ptr<HeldTensor> tensor) {
  if (tensor != nullptr && tensor->storage != nullptr) {
    Storage& storage = storages_[tensor->storage];
    if (storage.holders++ == 0) held_bytes_ += storage.bytes = tensor->storage_bytes;
  }
  value->tensor = std::move(tensor);
  entries_.push_back({NextNumber(), value});
}

void Tape::Uncount(HeldTensor& tensor) {
  const auto storage = storages_.find(std::exchange(tensor.storage, nullptr));
  if (storage == storages_.end() || --storage->second.holders > 0) return;
  held_bytes_ -= storage->second.bytes;
  storages_.erase(storage);
}

void Tape::LetGo(Value& value) {
  if (const std::unique_ptr<HeldTensor> tensor = std::move(value.tensor)) Uncount(*tensor);
}

bool Tape::IsWithinBudget(const Value& value) const {
  const uint64_t budget = is_in_update ? 0 : limits.ungated_bytes;
  return !value.is_unread() || ungated_bytes_ + value.tensor->bytes <= budget;
}

bool Tape::Afford(const Value& value) {
  if (!value.is_unread()) return value.reading != nullptr;
  if (is_light && !IsWithinBudget(value)) return false;
  ungated_bytes_ += value.tensor->bytes;
  return true;
}

void Tape::ReadNow(std::span<const ValuePtr> values, History& history) {
  std::vector<ValuePtr> unread;
  std::vector<TensorReader::Request> requests;
  for (const ValuePtr& value : values) {
    if (!value->is_unread() || !Afford(*value)) continue;
    unread.push_back(value);
    requests.push_back({value->tensor.get(), history.OnNewKind()});
  }
  if (unread.empty()) return;
  std::vector<TensorReader::Answer> answers = reader_->Read(requests, nullptr);
  for (size_t i = 0; i < unread.size(); ++i) {
    auto* reading = std::get_if<std::shared_ptr<const Reading>>(&answers[i]);
    if (reading == nullptr) continue;
    unread[i]->reading = std::move(*reading);
    LetGo(*unread[i]);
    AddSuspect({unread[i], &history});
  }
}

void Tape::AddSuspect(Suspect suspect) {
  if (suspects_.size() >= limits.values_in_model) return;
  suspect.number = NextNumber();
  // A full step ends a block at each parameter's gradient, before this one has reached a sentinel.
  const bool may_wait = suspect.travels && (is_light || !IsWithinBudget(*suspect.value));
  suspect.is_sentinel = !may_wait && Afford(*suspect.value);
  if (suspect.is_sentinel || suspect.question != Suspect::Question::kNone) {
    suspects_.push_back(std::move(suspect));
  }
}

void Tape::SuspectHidden(const Value& result, bool is_masked) {
  size_t place = 0;
  ForEachOperand(result, [&](const ValuePtr& operand) {
    if (!MayHaveGradient(*operand)) return;
    History& history = result.site->operands.at(std::min<size_t>(place++, 1));
    if (is_masked && MayReachGradients(*operand)) {
      AddSuspect({operand, &history, Suspect::Question::kHidden, result.function});
    } else if (is_light && operand->is_unread() && operand->tensor->storage != nullptr &&
               !ShowsAllOf(result, *operand)) {
      AddSuspect({operand, &history});
    }
  });
}

bool Tape::has_urgent_suspects() const {
  return std::ranges::any_of(suspects_, &Suspect::is_urgent);
}

std::vector<Suspect> Tape::TakeSuspects(bool ends_block) {
  std::vector<Suspect> taken;
  std::erase_if(suspects_, [&](const Suspect& suspect) {
    const bool is_due = ends_block || suspect.is_urgent();
    if (is_due) taken.push_back(suspect);
    return is_due;
  });
  return taken;
}

std::vector<ValuePtr> Tape::WithAncestors(std::span<const ValuePtr> roots) {
  const int64_t walk = NextNumber();
  std::vector<ValuePtr> found;
  found.reserve(2 * roots.size());
  const auto visit = [&](const ValuePtr& value) {
    if (std::exchange(value->visit, walk) != walk) found.push_back(value);
  };
  std::ranges::for_each(roots, visit);
  // NOLINTNEXTLINE(modernize-loop-convert): it grows.
  for (size_t i = 0; i < found.size(); ++i) ForEachOperand(*found[i], visit);
  return found;
}

bool Tape::Feeds(const Value& source, std::span<const ValuePtr> values) {
  if (source.users == 0) return false;
  return std::ranges::any_of(WithAncestors(values), [&](const ValuePtr& value) {
    return value->operands && std::ranges::any_of(*value->operands, [&](const Argument& operand) {
             return operand.value.get() == &source;
           });
  });
}

std::vector<ValuePtr> Tape::FindSideOutputs() const {
  std::vector<ValuePtr> found;
  for (const auto& [number, value] : entries_ | std::views::reverse) {
    if (number <= model_start_) break;
    if (value->users == 0 && value->operands && value->is_unread() &&
        value->tensor->IsKeptByProgram()) {
      found.push_back(value);
    }
  }
  return found;
}

std::vector<ValuePtr> Tape::Take(std::span<const ValuePtr> roots, bool ends_block) {
  if (!ends_block) return WithAncestors(roots);
  std::vector<ValuePtr> all(roots.begin(), roots.end());
  for (; !entries_.empty() && entries_.back().number > model_start_; entries_.pop_back()) {
    if (!IsReleased(*entries_.back().value)) all.push_back(std::move(entries_.back().value));
  }
  ungated_bytes_ = 0;
  has_gradients_ = false;
  return WithAncestors(all);
}

void Tape::Release(std::span<const ValuePtr> taken) {
  for (const ValuePtr& value : taken) {
    ForEachOperand(*value, [](const ValuePtr& operand) { --operand->users; });
    value->operands.reset();
    value->call.reset();
  }
  for (const ValuePtr& value : taken) {
    if (value->users == 0 || value->reading != nullptr) LetGo(*value);
  }
  while (!entries_.empty() && IsReleased(*entries_.back().value)) entries_.pop_back();
}

void Tape::Clear() {
  is_in_update = false;
  model_start_ = 0;
  suspects_.clear();
  Release(Take({}, /*ends_block=*/true));
  blame_ = std::make_shared<Blame>();
}

void Tape::DropOldest(size_t count) {
  std::vector<ValuePtr> dropped;
  for (; count > 0; --count, entries_.pop_front()) {
    const ValuePtr& value = dropped.emplace_back(std::move(entries_.front().value));
    ForEachOperand(*value, [&](const ValuePtr& operand) { dropped.push_back(operand); });
  }
  Release(dropped);
}

void Tape::WeakenLargest(const Value& latest, uint64_t most_bytes) {
  absl::flat_hash_set<const void*> spared;
  const auto spare = [&](const Value& value) {
    if (value.tensor != nullptr) spared.insert(value.tensor->storage);
  };
  spare(latest);
  ForEachOperand(latest, [&](const ValuePtr& operand) { spare(*operand); });

  std::vector<std::pair<uint64_t, const void*>> others;
  uint64_t bytes = 0;
  for (const auto& [id, storage] : storages_) {
    if (spared.contains(id)) continue;
    others.emplace_back(storage.bytes, id);
    bytes += storage.bytes;
  }
  if (bytes <= most_bytes) return;
  // Down to a half, so that this is rare.
  std::ranges::sort(others, std::greater());
  absl::flat_hash_set<const void*> weakened;
  for (const auto& [size, id] : others) {
    if (bytes <= most_bytes / 2) break;
    bytes -= size;
    weakened.insert(id);
  }
  std::vector<ValuePtr> all;
  for (const Entry& entry : entries_) all.push_back(entry.value);
  for (const ValuePtr& value : WithAncestors(all)) {
    value->call.reset();
    if (value->tensor == nullptr || !weakened.contains(value->tensor->storage)) continue;
    Uncount(*value->tensor);
    value->tensor->Weaken();
  }
}

}  // namespace healthpill::recorder

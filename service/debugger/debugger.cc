#include "service/debugger/debugger.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace healthpill::debugger {
namespace {

bool Includes(Ranks ranks, int64_t rank) { return !ranks || *ranks == rank; }

}  // namespace

bool Plan::Watches(std::string_view tensor, bool by_default) const {
  bool watched = by_default;
  for (const Rule& rule : rules) {
    if (rule.kind == Rule::Kind::kKeep || !rule.tensors.Matches(tensor)) continue;
    if (rule.kind == Rule::Kind::kBreak) return true;
    watched = rule.kind == Rule::Kind::kWatch;
  }
  return watched;
}

bool Plan::Keeps(std::string_view tensor) const {
  return std::ranges::any_of(rules, [&](const Rule& rule) {
    return rule.kind == Rule::Kind::kKeep && rule.tensors.Matches(tensor);
  });
}

bool Plan::has_unwatch() const {
  return std::ranges::count(rules, Rule::Kind::kUnwatch, &Rule::kind) > 0;
}

Debugger::Debugger(const Options& options)
    : values_(options.keep_bytes), state_{.order = options.order} {
  if (options.keep) Add({Rule::Kind::kKeep, *options.keep});
}

Plan Debugger::PlanFor(int64_t rank) const {
  const std::scoped_lock lock(mutex_);
  Plan plan{.armed = OrderOf(rank).kind != Order::Kind::kRun};
  for (const Rule& rule : state_.rules) {
    if (!Includes(rule.rank, rank)) continue;
    plan.rules.push_back(rule);
    plan.armed |= rule.kind == Rule::Kind::kBreak;
  }
  plan.armed &= !closed_;
  return plan;
}

std::optional<Debugger::Ticket> Debugger::Arrive(Stop stop, std::function<void()> resume) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) stop.reason = ReasonToHold(stop);
  if (stop.reason.empty()) return std::nullopt;
  spdlog::info(
      "run {:?}, rank {} is paused in step {}, {} ({:?}); `healthpill debug continue` resumes it",
      stop.attempt->run, stop.attempt->rank, stop.step.number,
      stop.tensor ? fmt::format("at {:?}", stop.tensor->tensor) : "before it runs", stop.reason);
  const Ticket ticket{++tickets_};
  state_.paused[ticket] = std::move(stop);
  resumers_[ticket] = std::move(resume);
  return ticket;
}

void Debugger::Release(Ticket ticket) {
  const std::scoped_lock lock(mutex_);
  Resume([&](Ticket held, const Stop&) { return held == ticket; });
}

void Debugger::Give(const Order& order, Ranks ranks) {
  const std::scoped_lock lock(mutex_);
  if (ranks) {
    state_.orders_by_rank[*ranks] = order;
  } else {
    state_.order = order;
    state_.orders_by_rank.clear();
  }
  if (order.kind == Order::Kind::kPause) return;
  Resume([&](Ticket, const Stop& stop) { return Includes(ranks, stop.attempt->rank); });
}

int64_t Debugger::Add(Rule rule) {
  const std::scoped_lock lock(mutex_);
  rule.id = ++rule_ids_;
  return state_.rules.emplace_back(std::move(rule)).id;
}

absl::Status Debugger::Remove(std::optional<int64_t> id) {
  const std::scoped_lock lock(mutex_);
  const size_t removed =
      std::erase_if(state_.rules, [&](const Rule& rule) { return !id || rule.id == id; });
  if (removed > 0 || !id) return absl::OkStatus();
  return absl::NotFoundError(
      fmt::format("there is no rule {}; `healthpill debug status` lists them", *id));
}

void Debugger::Close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  Resume([](Ticket, const Stop&) { return true; });
}

Debugger::State Debugger::state() const {
  const std::scoped_lock lock(mutex_);
  return state_;
}

const Order& Debugger::OrderOf(int64_t rank) const {
  const auto own = state_.orders_by_rank.find(rank);
  return own != state_.orders_by_rank.end() ? own->second : state_.order;
}

std::string Debugger::ReasonToHold(const Stop& stop) {
  const int64_t rank = stop.attempt->rank;
  for (const Rule& rule : state_.rules) {
    if (stop.tensor && rule.kind == Rule::Kind::kBreak && Includes(rule.rank, rank) &&
        rule.tensors.Matches(stop.tensor->tensor) &&
        (!rule.condition || rule.condition->IsMetBy(*stop.tensor))) {
      return fmt::format("breakpoint {}", rule.id);
    }
  }
  const Order& order = OrderOf(rank);
  if (order.kind == Order::Kind::kPause) return "pause";
  if (order.kind == Order::Kind::kUntil && stop.tensor && order.condition->IsMetBy(*stop.tensor)) {
    return order.condition->text();
  }
  if (order.kind != (stop.tensor ? Order::Kind::kNextTensor : Order::Kind::kNextRun)) return "";
  if (order.count <= 1) return "step";
  --state_.orders_by_rank.try_emplace(rank, order).first->second.count;  // Each rank counts alone.
  return "";
}

void Debugger::Resume(const std::function<bool(Ticket, const Stop&)>& chosen) {
  std::erase_if(state_.paused, [&](const auto& entry) {
    if (!chosen(entry.first, entry.second)) return false;
    resumers_.extract(entry.first).mapped()();
    return true;
  });
}

}  // namespace healthpill::debugger

#include "python/extension/torch/hooks.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <ranges>
#include <utility>

#include "python/extension/gil.h"
#include "python/extension/text.h"
#include "python/extension/torch/harmless.h"

namespace healthpill::python {

using recorder::Sighting;
using recorder::ValuePtr;
using recorder::Watched;

namespace {

void SetShard(const recorder::Shard& shard, recorder::TensorReader::Answer& answer) {
  if (auto* reading = std::get_if<std::shared_ptr<const recorder::Reading>>(&answer)) {
    auto of_shard = std::make_shared<recorder::Reading>(**reading);
    of_shard->shard = shard;
    *reading = std::move(of_shard);
  }
}

}  // namespace

Hooks::Hooks(std::shared_ptr<recorder::Recorder> recorder, std::shared_ptr<Values> values,
             bool has_ops, nb::object owner, nb::object model)
    : values(std::move(values)),
      journal(std::move(recorder), this->values->tape, this->values->journals,
              {[this](const auto& name, Place place) { Tell("on_evaluated", name, place); },
               [this](const auto& name, const auto& why) { Tell("on_unreadable", name, why); },
               [this](const recorder::BlockReport& report) { saving.OfferOps(report); }}),
      saving(this->values, journal, owner),
      has_ops(has_ops),
      owner_(std::move(owner)),
      model_(std::move(model)) {}

template <class Work>
void Hooks::Guarded(Work work) {
  Harmlessly(*this, [&] {
    const Torch::WithoutModes without_modes(*values->torch);
    work();
    AwaitAlarms();
  });
}

ValuePtr Hooks::Watch(nb::handle tensor, const recorder::TensorName& name) {
  const Torch& torch = *values->torch;
  const int64_t version = torch.VersionOf(tensor);
  const bool is_last = last_tensor_ && Call(last_tensor_).is(tensor) && version == last_version_;
  if (!is_last) last_gradient_.reset();
  // In inference mode, only the ops tell whether it has changed.
  if (is_last && version != Torch::kNoVersion && (last_value_->tensor || last_value_->reading)) {
    return last_value_;
  }
  ValuePtr value = values->Watch(tensor, name);
  last_tensor_ = torch.IsParameter(tensor) ? nb::object() : nb::weakref(tensor);
  last_version_ = version;
  return last_value_ = value;
}

void Hooks::WatchGradient(nb::handle tensor, std::shared_ptr<Watched> name, bool is_sentinel) {
  const Torch& torch = *values->torch;
  std::shared_ptr<Gradient> gradient = last_gradient_;
  if (gradient == nullptr) {
    const nb::object node = torch.GradFn(tensor);
    if (node.is_none()) return;
    last_gradient_ = gradient = std::make_shared<Gradient>();
    torch.AddGradientHook(tensor, node,
                          nb::cast(GradientHook{shared_from_this(), gradient, false}));
    // After an in-place op on a view, only a hook on its base fires.
    const nb::object base = torch.Base(tensor);
    const nb::object base_node = base.is_none() ? nb::none() : torch.GradFn(base);
    if (!base_node.is_none() && torch.BytesOf(base) == torch.BytesOf(tensor)) {
      gradient->shape = torch.ShapeOf(tensor);
      torch.AddGradientHook(base, base_node,
                            nb::cast(GradientHook{shared_from_this(), gradient, true}));
    }
  }
  gradient->names.push_back(std::move(name));
  gradient->is_sentinel |= is_sentinel;
}

void Hooks::GiveGradientTo(std::shared_ptr<KeptCall> call, size_t output) {
  if (call == nullptr || last_gradient_ == nullptr || last_gradient_->call != nullptr) return;
  last_gradient_->call = std::move(call);
  last_gradient_->output = output;
  last_gradient_->is_sentinel = true;
}

void Hooks::EndBlockAtGradientOf(nb::handle tensor, std::shared_ptr<Watched> name) {
  const nb::object node = values->torch->GradFn(tensor);
  if (node.is_none()) return;
  auto gradient = std::make_shared<Gradient>(
      Gradient{.names = {std::move(name)}, .is_sentinel = true, .is_recorded = false});
  values->torch->AddGradientHook(
      tensor, node, nb::cast(GradientHook{shared_from_this(), std::move(gradient), false}));
}

void Hooks::OnGradient(Gradient& gradient, nb::handle tensor, bool is_of_base) {
  const bool has_come = std::exchange(gradient.has_come, !is_of_base);
  if ((is_of_base && has_come) || tensor.is_none() || !journal.is_watching()) return;
  Guarded([&] {
    Sighting sighting{.is_sentinel = gradient.is_sentinel || !journal.is_light(),
                      .shape = is_of_base ? gradient.shape : std::nullopt,
                      .scale = ScaleInBackward()};
    sighting.value = values->Hold(tensor);
    if (!gradient.is_recorded) sighting.pass = Sighting::Pass::kEvaluation;
    for (const std::shared_ptr<Watched>& name : gradient.names | std::views::reverse) {
      sighting.watched = name;
      journal.Add(sighting);
    }
    if (sighting.is_sentinel) journal.EndBlock();
    if (gradient.is_sentinel) saving.OnGradient(gradient.call, gradient.output, tensor);
  });
}

void Hooks::OnLocalGradient(const LocalGradient& gradient, nb::handle source, bool is_parameter) {
  if (!journal.is_watching()) return;
  Guarded([&] {
    const Torch& torch = *values->torch;
    const nb::object tensor =
        is_parameter ? nb::getattr(source, torch.names.grad) : nb::borrow(source);
    if (tensor.is_none()) return;
    const std::shared_ptr<Watched>& name = gradient.name;
    Sighting sighting{.watched = name, .is_sentinel = true, .scale = ScaleInBackward()};
    sighting.value = values->Hold(tensor);
    // A view may lie in a bucket, which a collective is about to overwrite.
    if (!journal.is_light() || gradient.is_taken_at_once || name->is_overwritten ||
        !torch.Base(tensor).is_none()) {
      const recorder::TensorReader::Request request{sighting.value->tensor.get(),
                                                    name->history.OnNewKind(), true};
      sighting.answer = values->tape->reader().Read({&request, 1}, nullptr)[0];
      if (gradient.shard) SetShard(*gradient.shard, sighting.answer);
      // Whoever takes it may free it, and its memory must not be held then.
      if (gradient.is_taken_at_once && sighting.answer.index() != 0) {
        values->tape->LetGo(*sighting.value);
      }
    }
    journal.Add(std::move(sighting));
    if (!journal.is_light()) journal.EndBlock();
  });
}

// Python has the block end with each backward pass, and knows the loss scale.
std::shared_ptr<const recorder::LazyPill> Hooks::ScaleInBackward() {
  has_seen_gradient = true;
  const auto task = nb::cast<int64_t>(Call(values->torch->graph_task_id));
  if (std::exchange(graph_task_, task) != task) {
    const nb::object scale = Tell("on_backward");
    scale_ = scale.is_none()
                 ? nullptr
                 : std::make_shared<recorder::LazyPill>(nb::cast<const recorder::LazyPill&>(scale));
  }
  return scale_;
}

Sighting::Pass Hooks::ForwardPass() const {
  const nb::object model = Call(model_);
  const bool is_training =
      is_inference || model.is_none() || IsTrue(nb::getattr(model, values->torch->names.training));
  return is_training ? Sighting::Pass::kTraining : Sighting::Pass::kUndecided;
}

void Hooks::AddReading(const nb::str& name, Role role, nb::handle reading, Place place,
                       ValuePtr value, bool is_evaluation, bool ends_block,
                       const recorder::LazyPill* scale) {
  const Torch::WithoutModes without_modes(*values->torch);
  Sighting sighting{journal.Find(Utf8(name), role), std::move(value), /*is_sentinel=*/true};
  sighting.place = place;
  if (scale != nullptr) sighting.scale = std::make_shared<recorder::LazyPill>(*scale);
  sighting.answer = ToAnswer(reading);
  if (sighting.value && !sighting.value->name) sighting.value->name = sighting.watched->name;
  if (place != Place::kLogged && IsGradient(role)) {
    sighting.scale = ScaleInBackward();
  } else if (place != Place::kLogged) {
    sighting.pass = is_evaluation ? Sighting::Pass::kEvaluation : ForwardPass();
  }
  journal.Add(std::move(sighting));
  ends_block ? journal.EndBlock() : journal.ReadSentinels();
  AwaitAlarms();
}

void Hooks::AddRows(const nb::list& named_readings, Role role, const recorder::LazyPill* scale,
                    bool is_gated) {
  const Torch::WithoutModes without_modes(*values->torch);
  recorder::Row row{.role = role, .wall_time_us = NowInMicroseconds(), .is_gated = is_gated};
  if (scale != nullptr) row.scale = std::make_shared<recorder::LazyPill>(*scale);
  for (const nb::handle pair : named_readings) {
    const auto each = nb::borrow<nb::tuple>(pair);
    row.name = journal.Find(Utf8(nb::borrow<nb::str>(each[0])), role)->name;
    if (nb::isinstance<nb::str>(each[1])) {
      row.reading = Utf8(nb::borrow<nb::str>(each[1]));
    } else {
      row.reading = nb::cast<const recorder::Reading&>(each[1]);
    }
    journal.Add(row);
  }
  AwaitAlarms();
}

void Hooks::AddUpdatedRows(const nb::list& named_readings, const nb::list& tensors, Role role,
                           const recorder::LazyPill* scale, bool are_own) {
  using enum recorder::Result::Source;
  const Torch::WithoutModes without_modes(*values->torch);
  Sighting sighting{.is_sentinel = true};
  if (scale != nullptr) sighting.scale = std::make_shared<recorder::LazyPill>(*scale);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto each = nb::borrow<nb::tuple>(named_readings[i]);
    sighting.watched = journal.Find(Utf8(nb::borrow<nb::str>(each[0])), role);
    sighting.answer = ToAnswer(each[1]);
    sighting.value = tensors[i].is_none() ? nullptr : values->Written(tensors[i]);
    const auto* reading = std::get_if<std::shared_ptr<const recorder::Reading>>(&sighting.answer);
    if (sighting.value && reading != nullptr) sighting.value->reading = *reading;
    journal.Add(sighting);
  }
  if (role != Role::kOptimizer) journal.EndBlock(are_own ? kRecordedBefore : kRecorded);
  AwaitAlarms();
}

void Hooks::BeginCall() {
  is_in_call = true;
  is_in_training_pass = IsTrue(Call(values->torch->is_grad_enabled));
  if (is_in_training_pass) last_forward_step = journal.recorder().step();
}

void Hooks::EndCall() { is_in_call = is_in_training_pass = false; }

void Hooks::EndBlock() {
  Guarded([&] {
    journal.EndBlock();
    saving.EndBackward();
  });
}

void Hooks::Settle(bool was_training) {
  Guarded([&] { journal.Settle(was_training); });
}

void Hooks::BeginCapture() {
  Guarded([&] { journal.BeginCapture(); });
  values->torch->is_capturing = true;
}

recorder::Script Hooks::EndCapture() {
  recorder::Script script;
  Guarded([&] { script = journal.EndCapture(); });
  values->torch->is_capturing = false;
  if (!script.events.empty()) values->Clear();  // Its readings stand for no values.
  return script;
}

void Hooks::Play(const recorder::Script& script, recorder::Replay& replay) {
  last_forward_step = journal.recorder().step();
  Guarded([&] { journal.Play(script, replay); });
}

void Hooks::EndStep(recorder::Outcome outcome, std::optional<recorder::LazyPill> overflow) {
  last_tensor_.reset();
  last_value_.reset();
  last_gradient_.reset();
  block_call.reset();
  has_noticed_call = {};
  is_in_call = is_in_training_pass = false;
  Guarded([&] {
    saving.EndBackward();
    journal.EndStep(outcome, std::move(overflow));
  });
}

void Hooks::AwaitAlarms() {
  if (journal.TakeAlarm()) WithoutGil([&] { journal.recorder().AwaitAlarms(); });
}

}  // namespace healthpill::python

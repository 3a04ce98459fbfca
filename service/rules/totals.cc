#include "service/rules/totals.h"

#include <bit>

#include "service/model/fingerprint.h"

namespace healthpill::rules {

void Batch::Add(const Record& record) {
  const auto& pill = std::get<Pill>(record.summary);
  if (pill.count < 2 || record.role != Role::kActivation) return;
  if (signature == 0) first_tensor = record.tensor;
  // FNV-1a, since runs are compared by it, and Abseil's hash differs between processes.
  for (const double each :
       {static_cast<double>(pill.zero), pill.min, pill.max, pill.mean, pill.variance}) {
    signature = (signature ^ std::bit_cast<uint32_t>(static_cast<float>(each))) * 0x100000001b3 + 1;
  }
}

void NarrowGradients::Add(const Record& record, const Pill& pill) {
  if (pill.count == 0 || !HasNarrowRange(*record.dtype)) return;
  ++all;
  if (!HasUnderflowed(pill, *record.dtype)) return;
  ++(Magnitude(pill) == 0 ? zero : subnormal);
  if (!first_tensor.empty()) return;
  first_tensor = record.tensor;
  role = record.role;
  dtype = *record.dtype;
}

// A matrix that looks normal says nothing, since training keeps it so.
void Freshness::Add(const Record& weight, const Pill& pill) {
  constexpr uint64_t kFewestValues = 16;  // That show a distribution.
  constexpr uint64_t kFewestZeros = 4;    // That are no accident.
  constexpr double kOneUpdate = 0.021;    // Of Adam, at a high rate, in either direction.
  if (pill.count < kFewestZeros || !weight.shape) return;
  const bool is_vector = weight.shape->size() == 1;
  if (pill.count < kFewestValues) {
    fresh += is_vector && Magnitude(pill) <= kOneUpdate / 2 ? 1 : 0;
    return;
  }
  const double reach = Magnitude(pill) / std::sqrt(pill.variance);  // Uniform values reach 1.73.
  const double slack = 2 / std::sqrt(static_cast<double>(pill.count));
  if ((is_vector && pill.max - pill.min <= kOneUpdate) || reach <= 1.8 + slack) {
    ++fresh;
  } else if (is_vector || reach > 7) {
    ++learned;
  }
}

void Totals::Add(const Record& record, Purpose purpose, bool is_inner_gradient) {
  const auto& pill = std::get<Pill>(record.summary);
  if (purpose == Purpose::kData) batch.Add(record);
  if (record.role == Role::kActivation && record.shape) {
    loss.AddActivation(record.tensor, *record.shape, pill, purpose == Purpose::kObjective);
  }
  if (purpose == Purpose::kTrained && record.role == Role::kWeight) {
    weights_digest +=
        Fingerprint(pill.negative, pill.positive, std::bit_cast<uint64_t>(pill.min + 0.0),
                    std::bit_cast<uint64_t>(pill.max + 0.0));
  }
  if (!IsFloating(*record.dtype)) return;
  if (!learning_rate && IsLearningRate(record)) learning_rate = pill.mean;
  if (IsGradient(record.role)) {
    narrow_gradients.Add(record, pill);
    if (is_inner_gradient) return;
    loss.AddGradient(pill, record.role == Role::kLocalGradient);
    has_bad_gradient |= pill.nonfinite() > 0;
  }
  if (record.role != Role::kLocalGradient) return;
  if (backward_passes == 0) local_gradient = record.tensor;
  backward_passes += record.tensor == local_gradient ? 1 : 0;
}

void Totals::AddEvaluation(const Record& record) {
  const auto* pill = std::get_if<Pill>(&record.summary);
  if (pill != nullptr && record.shape) loss.AddActivation(record.tensor, *record.shape, *pill);
}

void Totals::AddParameter(const Record& record, bool is_untrained) {
  const auto& pill = std::get<Pill>(record.summary);
  freshness.Add(record, pill);
  weight_values += pill.count;
  untrained_values += is_untrained ? pill.count : 0;
}

}  // namespace healthpill::rules

#include "service/ingest/native/trainer_registry.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "kernels/status_macros.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/model/name_limiter.h"

namespace healthpill::native {
namespace {

constexpr std::string_view kSenderPrefix = "id ";
constexpr int64_t kLongestStride = int64_t{1} << 30;  // So that products of two do not overflow.

}  // namespace

absl::StatusOr<Attempt> ToAttempt(const v1::Trainer& trainer) {
  if (trainer.rank() < 0) {
    return absl::InvalidArgumentError(
        fmt::format("trainer.rank is {}, and ranks count from 0", trainer.rank()));
  }
  HP_RETURN_IF_ERROR(CheckNameLength(trainer.run(), "trainer.run"));
  HP_RETURN_IF_ERROR(CheckNameLength(trainer.fallback_run(), "trainer.fallback_run"));
  HP_RETURN_IF_ERROR(CheckNameLength(trainer.id(), "trainer.id"));
  if (trainer.include().size() > kMaxMetadataBytes) {
    return absl::InvalidArgumentError(
        fmt::format("trainer.include is longer than the limit of {} bytes", kMaxMetadataBytes));
  }
  return Attempt{.rank = trainer.rank(),
                 .sender = std::string(kSenderPrefix) + trainer.id(),
                 .every = std::clamp<int64_t>(trainer.every(), 1, kLongestStride),
                 .watch = trainer.include(),
                 .filters_itself = true,
                 .send_every = std::clamp<int64_t>(trainer.send_every(), 1, kLongestStride),
                 .resends = true,
                 .runs_rules = trainer.runs_rules()};
}

absl::StatusOr<std::unique_ptr<TrainerRegistry>> TrainerRegistry::Create(std::string run,
                                                                         store::Writer& writer) {
  HP_ASSIGN_OR_RETURN(const std::unique_ptr<store::Reader> reader, writer.OpenOwnReader());
  HP_ASSIGN_OR_RETURN(const std::vector<store::StoredAttempt> stored, reader->Attempts());
  return std::unique_ptr<TrainerRegistry>(new TrainerRegistry(std::move(run), stored, writer));
}

TrainerRegistry::TrainerRegistry(std::string run, store::AttemptSpan stored, store::Writer& writer)
    : run_(std::move(run)), writer_(writer) {
  for (Attempt attempt : stored) {
    if (!attempt.sender.starts_with(kSenderPrefix)) continue;
    attempt.resends = true;
    known_[{attempt.sender, attempt.rank}] = std::make_shared<Attempt>(attempt);
  }
}

absl::StatusOr<std::shared_ptr<const Attempt>> TrainerRegistry::Admit(const v1::Trainer& trainer) {
  HP_ASSIGN_OR_RETURN(Attempt attempt, ToAttempt(trainer));
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const Attempt>& known = known_[{attempt.sender, attempt.rank}];
  if (known && !trainer.id().empty()) {
    if (known->runs_rules == attempt.runs_rules) return known;
    const auto told = std::make_shared<Attempt>(*known);  // The store had not said.
    told->runs_rules = attempt.runs_rules;
    return known = told;
  }

  for (const std::string& name : {trainer.run(), run_, trainer.fallback_run()}) {
    if (attempt.run.empty()) attempt.run = std::string(absl::StripAsciiWhitespace(name));
  }
  attempt.named = !attempt.run.empty();
  if (!attempt.named) attempt.run = UniqueRunName("run");
  attempt.number = writer_.BeginAttempt(attempt.run, attempt.rank);
  spdlog::info("run {:?}, rank {}, attempt {} has begun", attempt.run, attempt.rank,
               attempt.number);
  known = std::make_shared<Attempt>(std::move(attempt));
  return known;
}

int64_t TrainerRegistry::CountConnection(const Attempt& attempt) {
  const std::scoped_lock lock(mutex_);
  return ++connections_[&attempt];
}

bool TrainerRegistry::HasLeft(const Attempt& attempt, int64_t connection) {
  const std::scoped_lock lock(mutex_);
  return !is_closed_ && connections_[&attempt] == connection;
}

void TrainerRegistry::Close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
}

}  // namespace healthpill::native

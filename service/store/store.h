// The way into a store. Nothing that uses what these give knows which kind it is.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "service/store/clickhouse/address.h"
#include "service/store/reader.h"
#include "service/store/sink.h"

namespace healthpill::store {

struct Location {
  std::filesystem::path logdir;
  // If it is set, the store is there, and the logdir is only a server's outbox.
  std::optional<clickhouse::Address> url;

  // About how long it takes until readers see what has been committed.
  std::chrono::duration<double> lag() const {
    return url ? url->batch_time : std::chrono::seconds(0);
  }

  // For people to read.
  std::string ToString() const;
};

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(const Location& location);

// Creates the store if need be. The caller holds the logdir's lock. Where readers see
// entries only later, `after_sending` is called then, on any thread.
absl::StatusOr<std::unique_ptr<Sink>> OpenSink(const Location& location,
                                               std::function<void()> after_sending);

// `attempts` are all those of one run.
absl::Status DeleteRun(const Location& location, AttemptSpan attempts);

}  // namespace healthpill::store

// The way into a store, of either kind.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/clickhouse/address.h"
#include "service/store/reader.h"
#include "service/store/sink.h"

namespace healthpill::store {

struct Location {
  std::filesystem::path logdir;
  // If it is set, the store is there, and the logdir is only a server's outbox.
  std::optional<clickhouse::Address> url;
  // If it is set, it gives a reader of the ranks' files in the logdir, or null if there are none.
  std::function<std::unique_ptr<Reader>()> open_files;

  // About how long it takes until readers see what has been committed.
  std::chrono::duration<double> lag() const {
    return url ? url->batch_time : std::chrono::seconds(0);
  }

  // For people to read.
  std::string ToString() const;
};

// Of the location's own store.
absl::StatusOr<std::unique_ptr<Reader>> OpenReader(const Location& location);

// Of its own store and of its ranks' files, as far as they exist. Fails if neither does.
absl::StatusOr<std::vector<std::unique_ptr<Reader>>> OpenReaders(const Location& location);

// Of those, the one that has the run, or else the one that was written to last.
absl::StatusOr<std::unique_ptr<Reader>> OpenReaderOfRun(const Location& location,
                                                        std::string_view run);

// Creates the store if need be. The caller holds the logdir's lock. Where readers see
// entries only later, `after_sending` is called then, on any thread.
absl::StatusOr<std::unique_ptr<Sink>> OpenSink(const Location& location,
                                               std::function<void()> after_sending);

// `attempts` are all those of one run.
absl::Status DeleteRun(const Location& location, AttemptSpan attempts);

}  // namespace healthpill::store

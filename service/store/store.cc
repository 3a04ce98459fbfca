#include "service/store/store.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "kernels/status_macros.h"
#include "service/store/clickhouse/forwarder.h"
#include "service/store/clickhouse/reader.h"
#include "service/store/clickhouse/schema.h"
#include "service/store/sqlite/eraser.h"
#include "service/store/sqlite/inserter.h"
#include "service/store/sqlite/reader.h"
#include "service/store/sqlite/schema.h"

namespace healthpill::store {

std::string Location::ToString() const { return url ? url->ToString() : logdir.string(); }

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(const Location& location) {
  if (location.url) return clickhouse::OpenReader(*location.url);
  return sqlite::OpenReader(location.logdir / sqlite::kFileName);
}

absl::StatusOr<std::vector<std::unique_ptr<Reader>>> OpenReaders(const Location& location) {
  std::unique_ptr<Reader> of_files = location.open_files ? location.open_files() : nullptr;
  absl::StatusOr<std::unique_ptr<Reader>> of_store = OpenReader(location);
  std::vector<std::unique_ptr<Reader>> readers;
  if (!of_files || !absl::IsNotFound(of_store.status())) {
    HP_ASSIGN_OR_RETURN(readers.emplace_back(), std::move(of_store));
  }
  if (of_files) readers.push_back(std::move(of_files));
  return readers;
}

absl::StatusOr<std::unique_ptr<Reader>> OpenReaderOfRun(const Location& location,
                                                        std::string_view run) {
  HP_ASSIGN_OR_RETURN(std::vector<std::unique_ptr<Reader>> readers, OpenReaders(location));
  if (readers.size() == 1) return std::move(readers[0]);
  // Whether it has the very name, and one like it; its last write; and its index.
  std::tuple<bool, bool, int64_t, size_t> best;
  for (size_t i = 0; i < readers.size(); ++i) {
    HP_ASSIGN_OR_RETURN(const std::vector<StoredAttempt> attempts, readers[i]->Attempts());
    for (const StoredAttempt& attempt : attempts) {
      const bool is_named =
          absl::EqualsIgnoreCase(attempt.run, absl::StripAsciiWhitespace(std::string(run)));
      best = std::max(best, {attempt.run == run, is_named, attempt.last_write_us, i});
    }
  }
  return std::move(readers[std::get<size_t>(best)]);
}

absl::StatusOr<std::unique_ptr<Sink>> OpenSink(const Location& location,
                                               std::function<void()> after_sending) {
  if (location.url) {
    return clickhouse::OpenForwarder(*location.url, location.logdir, std::move(after_sending));
  }
  return sqlite::Inserter::Open(location.logdir / sqlite::kFileName);
}

absl::Status DeleteRun(const Location& location, AttemptSpan attempts) {
  if (location.url) {
    clickhouse::Client client(*location.url);
    return clickhouse::DeleteRun(client, attempts);
  }
  HP_ASSIGN_OR_RETURN(const std::unique_ptr<Reader> reader, OpenReader(location));
  HP_ASSIGN_OR_RETURN(sqlite::Eraser eraser, sqlite::Eraser::Open(location.logdir));
  return eraser.EraseRun(attempts, *reader);
}

}  // namespace healthpill::store

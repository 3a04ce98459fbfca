// The way into a store. Nothing that uses what these give knows which kind it is.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "service/store/reader.h"
#include "service/store/sink.h"

namespace healthpill::store {

struct Location {
  std::filesystem::path logdir;

  // For people to read.
  std::string ToString() const;
};

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(const Location& location);

// Creates the store if need be. The caller holds the logdir's lock.
absl::StatusOr<std::unique_ptr<Sink>> OpenSink(const Location& location);

// `attempts` are all those of one run.
absl::Status DeleteRun(const Location& location, AttemptSpan attempts);

}  // namespace healthpill::store

// Makes the ranks' files in a logdir readable beside its store.
#pragma once

#include <functional>
#include <string>

#include "service/store/store.h"

namespace healthpill::files {

struct LogdirOptions {
  // Gets a sentence for each file that cannot be read at all, once.
  std::function<void(const std::string&)> on_fault = [](const std::string&) {};
  std::function<void(double)> progress;  // As for MakeReader.
  std::string name_part;                 // As for Scan.
};

// The location with its `open_files`, unless that is set or it has a URL. Each reader sees the
// files as they were a moment before it was opened. What one has cataloged serves the later ones.
store::Location WithFiles(store::Location location, LogdirOptions options);

}  // namespace healthpill::files

// What a test of the service needs around it: a store's folder, and the log.
#pragma once

#include <filesystem>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "service/store/reader.h"

namespace spdlog {
class logger;  // NOLINT(readability-identifier-naming)
}

namespace healthpill {

// A record as it was read back, with the attempt that it belongs to.
struct StoredRecord : Record {
  std::string run;
  int64_t rank;
  int64_t attempt;
};

class Sandbox {
 public:
  Sandbox();
  ~Sandbox();

  const std::filesystem::path& logdir() const { return logdir_; }
  std::string log() const { return log_.str(); }

  store::Reader Reader() const { return store::Reader::Open(logdir_).value(); }
  std::vector<StoredRecord> Records(const store::RecordFilter& filter = {}) const;

  // "run/rank/attempt/step/order tensor" for each record.
  std::vector<std::string> Keys() const;

  // "tensor: reason" for each kind of reject.
  std::vector<std::string> Rejects() const;

 private:
  std::filesystem::path root_;
  std::filesystem::path logdir_;
  std::ostringstream log_;
  std::shared_ptr<spdlog::logger> previous_logger_;
};

}  // namespace healthpill

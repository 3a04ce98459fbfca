#include "tests/service/sandbox.h"

#include <gtest/gtest.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <cstdlib>

namespace healthpill {

Sandbox::Sandbox() : previous_logger_(spdlog::default_logger()) {
  std::string name = std::filesystem::temp_directory_path() / "healthpill-test-XXXXXX";
  root_ = mkdtemp(name.data());
  logdir_ = root_ / "журнал ?#%20";
  spdlog::set_default_logger(std::make_shared<spdlog::logger>(
      "test", std::make_shared<spdlog::sinks::ostream_sink_mt>(log_)));
}

Sandbox::~Sandbox() {
  spdlog::set_default_logger(previous_logger_);
  std::filesystem::remove_all(root_);
}

std::vector<StoredRecord> Sandbox::Records(const store::RecordFilter& filter) const {
  store::Reader reader = Reader();
  const std::vector<store::StoredAttempt> attempts = reader.Attempts().value();
  std::vector<StoredRecord> all;
  for (const store::StoredAttempt& attempt : attempts) {
    const auto collect = [&](const Step&, const std::vector<Record>& records) {
      for (const Record& record : records) {
        all.push_back({record, attempt.run, attempt.rank, attempt.number});
      }
    };
    EXPECT_EQ(reader.ForEachStep(attempt, filter, collect), absl::OkStatus());
  }
  return all;
}

std::vector<std::string> Sandbox::Keys() const {
  std::vector<std::string> keys;
  for (const StoredRecord& record : Records()) {
    keys.push_back(fmt::format("{}/{}/{}/{}/{} {}", record.run, record.rank, record.attempt,
                               record.step, record.order, record.tensor));
  }
  return keys;
}

std::vector<std::string> Sandbox::Rejects() const {
  store::Reader reader = Reader();
  const std::vector<store::StoredAttempt> attempts = reader.Attempts().value();
  std::vector<std::string> rejects;
  for (const store::StoredAttempt& attempt : attempts) {
    const std::vector<store::RejectGroup> groups = reader.Rejects(attempt).value();
    for (const store::RejectGroup& group : groups) {
      rejects.push_back(group.first.tensor + ": " + group.first.reason);
    }
  }
  return rejects;
}

}  // namespace healthpill

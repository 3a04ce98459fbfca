#include "service/store/schema.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "kernels/status_macros.h"

namespace healthpill::store {
namespace {

constexpr int64_t kApplicationId = 0x50494C4C;  // "PILL"

constexpr const char* kTables = R"sql(
CREATE TABLE attempts (
  id INTEGER PRIMARY KEY,
  run TEXT NOT NULL, rank INTEGER NOT NULL, attempt INTEGER NOT NULL,
  sender TEXT NOT NULL, named INTEGER NOT NULL, every INTEGER NOT NULL, watch TEXT NOT NULL,
  filters_itself INTEGER NOT NULL, send_every INTEGER NOT NULL,
  dropped_steps INTEGER NOT NULL DEFAULT 0, dropped_records INTEGER NOT NULL DEFAULT 0,
  first_write_us INTEGER NOT NULL, last_write_us INTEGER NOT NULL,
  UNIQUE (run, rank, attempt));

CREATE TABLE steps (
  attempt_id INTEGER, step INTEGER,
  iteration INTEGER NOT NULL, global_step INTEGER, graph INTEGER, ended INTEGER NOT NULL DEFAULT 0,
  skipped INTEGER, filtered INTEGER NOT NULL DEFAULT 0,
  records INTEGER NOT NULL DEFAULT 0, bad_records INTEGER NOT NULL DEFAULT 0,
  PRIMARY KEY (attempt_id, step)) WITHOUT ROWID;

CREATE TABLE tensors (
  id INTEGER PRIMARY KEY,
  run TEXT NOT NULL, name TEXT NOT NULL, device TEXT NOT NULL, role TEXT NOT NULL, dtype TEXT NOT NULL,
  shard TEXT NOT NULL,
  UNIQUE (run, name, device, role, dtype, shard));

-- An index by tensor would make writes ten times slower. One tensor's history is a seek a step.
CREATE TABLE records (
  attempt_id INTEGER, step INTEGER, tensor_id INTEGER, "order" INTEGER,
  wall_time_us INTEGER NOT NULL, shape TEXT,
  nan INTEGER, count INTEGER,
  neg_inf INTEGER, negative INTEGER, zero INTEGER, positive INTEGER, pos_inf INTEGER,
  min REAL, max REAL, mean REAL, variance REAL,
  PRIMARY KEY (attempt_id, step, tensor_id, "order")) WITHOUT ROWID;

-- This one is cheap: it holds few rows, and grows at its end.
CREATE INDEX bad_records ON records (attempt_id, step, tensor_id, "order", nan, neg_inf, pos_inf)
  WHERE nan > 0 OR neg_inf > 0 OR pos_inf > 0;

CREATE TABLE leaps (
  attempt_id INTEGER, step INTEGER, tensor_id INTEGER, earlier_peak REAL NOT NULL,
  PRIMARY KEY (attempt_id, step, tensor_id)) WITHOUT ROWID;

CREATE TABLE graphs (
  attempt_id INTEGER, graph INTEGER, signature TEXT NOT NULL, is_outline INTEGER NOT NULL,
  PRIMARY KEY (attempt_id, graph));

CREATE TABLE nodes (
  attempt_id INTEGER, graph INTEGER, name TEXT,
  op TEXT NOT NULL, inputs TEXT NOT NULL, watched INTEGER NOT NULL, gates TEXT NOT NULL,
  through TEXT NOT NULL,
  PRIMARY KEY (attempt_id, graph, name)) WITHOUT ROWID;

CREATE TABLE tracebacks (
  attempt_id INTEGER, node TEXT, frames TEXT NOT NULL,
  PRIMARY KEY (attempt_id, node));

CREATE TABLE sources (
  attempt_id INTEGER, path TEXT, text TEXT NOT NULL,
  PRIMARY KEY (attempt_id, path));

CREATE TABLE rejects (
  attempt_id INTEGER NOT NULL, step INTEGER, "order" INTEGER, tensor TEXT NOT NULL, reason TEXT NOT NULL,
  UNIQUE (attempt_id, step, "order"));
)sql";

absl::Status CheckFormat(sqlite::Database& database, const std::filesystem::path& file) {
  const int64_t application = database.Int("PRAGMA application_id");
  const int64_t version = database.Int("PRAGMA user_version");
  HP_RETURN_IF_ERROR(database.TakeStatus());
  if (application != kApplicationId) {
    return absl::FailedPreconditionError(
        fmt::format("{:?} is not a healthpill store", file.string()));
  }
  if (version != kFormatVersion) {
    return absl::FailedPreconditionError(
        fmt::format("{:?} has format {}, and this healthpill knows format {}; upgrade healthpill",
                    file.string(), version, kFormatVersion));
  }
  return absl::OkStatus();
}

std::string Dump(const nlohmann::json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

absl::StatusOr<sqlite::Database> OpenForReading(const std::filesystem::path& logdir) {
  const std::filesystem::path file = logdir / kFileName;
  std::error_code error;
  if (!std::filesystem::exists(file, error) && !error) {
    return absl::NotFoundError(fmt::format(
        "there is no store in {:?}; give --logdir the folder that `healthpill serve` wrote to",
        logdir.string()));
  }
  HP_ASSIGN_OR_RETURN(auto database, sqlite::Database::Open(file, sqlite::Database::Access::kRead));
  HP_RETURN_IF_ERROR(CheckFormat(database, file));
  return database;
}

absl::StatusOr<sqlite::Database> OpenForWriting(const std::filesystem::path& logdir) {
  const std::filesystem::path file = logdir / kFileName;
  HP_ASSIGN_OR_RETURN(auto database,
                      sqlite::Database::Open(file, sqlite::Database::Access::kWrite));
  if (database.Int("SELECT count(*) FROM sqlite_schema") == 0) {
    database.RunScript(
        fmt::format("BEGIN; PRAGMA application_id = {}; PRAGMA user_version = {}; {} COMMIT;",
                    kApplicationId, kFormatVersion, kTables)
            .c_str());
  }
  HP_RETURN_IF_ERROR(CheckFormat(database, file));
  // A commit reaches the operating system, and so survives the process, without waiting for the
  // disk.
  database.RunScript(
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = "
      "16000000;");
  HP_RETURN_IF_ERROR(database.TakeStatus());
  return database;
}

std::string EncodeShape(const Shape& shape) { return fmt::to_string(fmt::join(shape, ",")); }

Shape DecodeShape(const std::string& text) {
  Shape shape;
  const char* end = text.data() + text.size();
  for (const char* at = text.data(); at < end; ++at) {
    at = std::from_chars(at, end, shape.emplace_back()).ptr;
  }
  return shape;
}

std::string EncodeShard(const std::optional<Shard>& shard) {
  if (!shard) return "";
  Shape numbers = {shard->index, shard->count};
  numbers.insert(numbers.end(), shard->whole.begin(), shard->whole.end());
  return EncodeShape(numbers);
}

std::optional<Shard> DecodeShard(const std::string& text) {
  const Shape numbers = DecodeShape(text);
  if (numbers.size() < 2) return std::nullopt;
  return Shard{numbers[0], numbers[1], {numbers.begin() + 2, numbers.end()}};
}

std::string EncodeNames(const std::vector<std::string>& names) { return Dump(names); }

std::vector<std::string> DecodeNames(const std::string& text) {
  return nlohmann::json::parse(text);
}

std::string EncodeFrames(const std::vector<Frame>& frames) {
  nlohmann::json list = nlohmann::json::array();
  for (const Frame& frame : frames) {
    list.push_back(nlohmann::json::array({frame.file, frame.line, frame.function}));
  }
  return Dump(list);
}

std::vector<Frame> DecodeFrames(const std::string& text) {
  std::vector<Frame> frames;
  for (const nlohmann::json& frame : nlohmann::json::parse(text)) {
    frames.push_back({frame.at(0), frame.at(1), frame.at(2)});
  }
  return frames;
}

}  // namespace healthpill::store

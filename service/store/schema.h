// The store's file and its tables. docs/store.md explains them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/store/record.h"
#include "service/store/sqlite.h"

namespace healthpill::store {

inline constexpr int64_t kFormatVersion = 1;
inline constexpr const char* kFileName = "healthpill.db";
inline constexpr const char* kLockName = "healthpill.lock";

// A floating-point tensor leaps when its magnitude reaches this many times its earlier peak, once
// that peak has had this many steps to form.
inline constexpr double kLeapFactor = 100;
inline constexpr int64_t kStepsBeforeALeap = 3;

// Both refuse a file that is not a store of this format. Writing creates one if there is none.
absl::StatusOr<sqlite::Database> OpenForReading(const std::filesystem::path& logdir);
absl::StatusOr<sqlite::Database> OpenForWriting(const std::filesystem::path& logdir);

// The columns that hold more than one value.
std::string EncodeShape(const Shape& shape);
Shape DecodeShape(const std::string& text);
std::string EncodeShard(const std::optional<Shard>& shard);
std::optional<Shard> DecodeShard(const std::string& text);
std::string EncodeNames(const std::vector<std::string>& names);
std::vector<std::string> DecodeNames(const std::string& text);
std::string EncodeFrames(const std::vector<Frame>& frames);
std::vector<Frame> DecodeFrames(const std::string& text);

}  // namespace healthpill::store

// The store's file and its tables. docs/store.md explains them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "service/store/sqlite/database.h"

namespace healthpill::store::sqlite {

inline constexpr int64_t kFormatVersion = 1;
inline constexpr const char* kFileName = "healthpill.db";

// Of a row of `records`: whether it is in the index `bad_records`, and its Kinds.
inline constexpr std::string_view kIsBadSql = "(nan > 0 OR neg_inf > 0 OR pos_inf > 0)";
inline constexpr std::string_view kKindsSql =
    "(nan > 0) + 2 * (neg_inf > 0 IS TRUE) + 4 * (pos_inf > 0 IS TRUE)";

// Both refuse a file that is not a store of this format.
absl::StatusOr<Database> OpenExisting(const std::filesystem::path& file, Database::Access access);
absl::StatusOr<Database> OpenOrCreate(const std::filesystem::path& file);

}  // namespace healthpill::store::sqlite

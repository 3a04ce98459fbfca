// Reads a store in SQLite.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "service/store/reader.h"

namespace healthpill::store::sqlite {

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(const std::filesystem::path& file);

}  // namespace healthpill::store::sqlite

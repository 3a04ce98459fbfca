// Reads a store in ClickHouse.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "service/store/clickhouse/address.h"
#include "service/store/reader.h"

namespace healthpill::store::clickhouse {

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(const Address& address);

}  // namespace healthpill::store::clickhouse

// Speaks to ClickHouse's HTTP interface.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "service/store/clickhouse/address.h"
#include "service/store/clickhouse/row_binary.h"

namespace httplib {
class ClientImpl;
}

namespace healthpill::store::clickhouse {

// The only way by which text gets into a query: as a literal, or with backticks as a name. Old
// servers have no query parameters.
std::string Quote(std::string_view text, char mark = '\'');

// For one thread at a time, except for Abort.
//
// Errors are kUnavailable if waiting may help, kNotFound for a missing database or table, and
// kPermissionDenied for what the user or the certificate may not do.
class Client {
 public:
  using Parameters = std::multimap<std::string, std::string>;

  explicit Client(Address address);
  ~Client();

  const Address& address() const { return address_; }

  absl::Status Run(const std::string& sql);

  // `read_row` takes one row's fields each time.
  absl::Status ForEach(const std::string& sql, absl::FunctionRef<void(Rows&)> read_row);

  // In a cluster it returns only when every shard has its rows.
  absl::Status Insert(const std::string& table, const std::string& rows);

  // Fails unless the server answers within a second.
  absl::Status Ping();

  // Makes a call on another thread fail.
  void Abort();

 private:
  absl::StatusOr<std::string> Post(const Parameters& parameters, const std::string& body);

  const Address address_;
  const std::unique_ptr<httplib::ClientImpl> http_;
};

}  // namespace healthpill::store::clickhouse

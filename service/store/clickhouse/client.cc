#include "service/store/clickhouse/client.h"

#include <fmt/format.h>
#include <httplib.h>
#include <re2/re2.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <future>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "kernels/status_macros.h"
#include "service/access/http_client.h"

namespace healthpill::store::clickhouse {
namespace {

constexpr auto kLongestConnect = std::chrono::seconds(2);
constexpr auto kLongestQuery = std::chrono::minutes(5);
// A query may be slow, so while it runs, pings tell whether its server is still at work.
constexpr auto kPauseBeforeAPing = std::chrono::seconds(3);
constexpr int kMostMissedPings = 4;
constexpr size_t kLongestError = 400;

// Without the first, an error could come in the middle of an answer that had begun well. The next
// three make room for long lists of ids, and the last two give up on a shard that hangs.
Client::Parameters QuerySettings() {
  return {{"wait_end_of_query", "1"},       {"max_query_size", "100000000"},
          {"max_ast_elements", "10000000"}, {"max_expanded_ast_elements", "10000000"},
          {"receive_timeout", "15"},        {"connections_with_failover_max_tries", "1"}};
}

// While it lives, a server that hangs up on this thread causes an error, and does not end the
// process. Commands keep the signal for their output, so that `| head` stops them.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe_, &usual_);
  }

  ~NoSigpipe() {
    const timespec at_once{};
    sigtimedwait(&sigpipe_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &usual_, nullptr);
  }

 private:
  sigset_t sigpipe_{};
  sigset_t usual_{};
};

std::string FromEnvironment(const char* name, const char* otherwise) {
  const char* value = secure_getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

absl::Status NoAnswer(const Address& address, httplib::Error error) {
  HP_RETURN_IF_ERROR(access::CheckTrusted(error, address.ToString()));
  return absl::UnavailableError(
      fmt::format("ClickHouse does not answer at {} ({}); it should be the HTTP port, and with TLS "
                  "clickhouses://",
                  address.ToString(), httplib::to_string(error)));
}

absl::Status Refusal(const Address& address, const httplib::Response& response) {
  static const LazyRE2 kCode = {R"(Code: (\d+))"};
  int code = 0;
  RE2::PartialMatch(response.body, *kCode, &code);
  const std::string message =
      fmt::format("{} says {} {:?}", address.ToString(), response.status,
                  std::string(absl::StripAsciiWhitespace(response.body.substr(0, kLongestError))));
  // ClickHouse's codes, old and new.
  const std::set<int> no_such_table = {60, 81};
  const std::set<int> not_allowed = {164, 192, 193, 194, 195, 291, 497, 516};
  if (no_such_table.contains(code)) return absl::NotFoundError(message);
  if (not_allowed.contains(code) || response.status == 401 || response.status == 403) {
    return absl::PermissionDeniedError(message + "; see CLICKHOUSE_USER and CLICKHOUSE_PASSWORD");
  }
  return response.status < 500 ? absl::FailedPreconditionError(message)
                               : absl::UnavailableError(message);
}

}  // namespace

std::string Quote(std::string_view text, char mark) {
  std::string quoted(1, mark);
  for (const unsigned char byte : text) {
    const bool is_plain = absl::ascii_isalnum(byte) || byte == '_';
    quoted += is_plain ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02X}", byte);
  }
  return quoted + mark;
}

Client::Client(Address address)
    : address_(std::move(address)),
      http_(access::MakeHttpClient(address_.host, address_.port, address_.tls)) {
  const std::string user =
      address_.user.empty() ? FromEnvironment("CLICKHOUSE_USER", "default") : address_.user;
  http_->set_basic_auth(user, FromEnvironment("CLICKHOUSE_PASSWORD", ""));
  http_->set_tcp_nodelay(true);
  http_->set_connection_timeout(kLongestConnect);
  http_->set_read_timeout(kLongestQuery);
  http_->set_write_timeout(kLongestQuery);
}

Client::~Client() = default;

absl::Status Client::Run(const std::string& sql) { return Post(QuerySettings(), sql).status(); }

absl::Status Client::ForEach(const std::string& sql, absl::FunctionRef<void(Rows&)> read_row) {
  HP_ASSIGN_OR_RETURN(const std::string answer, Post(QuerySettings(), sql + " FORMAT RowBinary"));
  Rows rows(answer);
  while (!rows.empty()) read_row(rows);
  if (!rows.is_torn()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("the answer from {} is not ClickHouse's, or is cut short", address_.ToString()));
}

absl::Status Client::Insert(const std::string& table, const std::string& rows) {
  const std::string sql = fmt::format("INSERT INTO {} FORMAT RowBinary", table);
  return Post({{"insert_distributed_sync", "1"}, {"query", sql}}, rows).status();
}

absl::Status Client::Ping() {
  const NoSigpipe no_sigpipe;
  http_->set_connection_timeout(std::chrono::seconds(1));
  http_->set_read_timeout(std::chrono::seconds(1));
  const httplib::Result result = http_->Get("/ping");
  http_->set_connection_timeout(kLongestConnect);
  http_->set_read_timeout(kLongestQuery);
  return result ? absl::OkStatus() : NoAnswer(address_, result.error());
}

void Client::Abort() { http_->stop(); }

absl::StatusOr<std::string> Client::Post(const Parameters& parameters, const std::string& body) {
  std::future<httplib::Result> answer = std::async(std::launch::async, [&] {
    const NoSigpipe no_sigpipe;
    return http_->Post(httplib::append_query_params("/", parameters), body,
                       "application/octet-stream");
  });
  for (int missed = 0; answer.wait_for(kPauseBeforeAPing) != std::future_status::ready;) {
    missed = Client(address_).Ping().ok() ? 0 : missed + 1;
    if (missed < kMostMissedPings) continue;
    const NoSigpipe no_sigpipe;
    Abort();
    return absl::UnavailableError(
        fmt::format("ClickHouse at {} has stopped answering", address_.ToString()));
  }
  httplib::Result result = answer.get();
  if (!result) return NoAnswer(address_, result.error());
  if (result->status != 200) return Refusal(address_, *result);
  return std::move(result->body);
}

}  // namespace healthpill::store::clickhouse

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
#include "service/store/clickhouse/schema.h"

namespace healthpill::store::clickhouse {
namespace {

constexpr auto kLongestConnect = std::chrono::seconds(2);
constexpr auto kLongestQuery = std::chrono::minutes(5);
// A query may be slow, so while it runs, probes tell whether its servers are still at work.
constexpr auto kPauseBeforeAProbe = std::chrono::seconds(3);
constexpr auto kLongestProbe = std::chrono::seconds(11);
constexpr size_t kLongestError = 400;

// Without the first, an error could come in the middle of an answer that had begun well. The others
// make room for long lists of ids.
Client::Parameters QuerySettings() {
  return {{"wait_end_of_query", "1"},
          {"max_query_size", "100000000"},
          {"max_ast_elements", "10000000"},
          {"max_expanded_ast_elements", "10000000"}};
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

using Answer = std::future<httplib::Result>;

// `body` must outlive the answer.
Answer StartPost(httplib::ClientImpl& http, std::string path, const std::string& body) {
  return std::async(std::launch::async, [&http, path = std::move(path), &body] {
    const NoSigpipe no_sigpipe;
    return http.Post(path, body, "application/octet-stream");
  });
}

bool ComesWithin(const Answer& answer, std::chrono::seconds time) {
  return answer.wait_for(time) == std::future_status::ready;
}

std::string FromEnvironment(const char* name, const char* otherwise) {
  const char* value = secure_getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::unique_ptr<httplib::ClientImpl> Connect(const Address& address) {
  auto http = access::MakeHttpClient(address.host, address.port, address.tls);
  const std::string user =
      address.user.empty() ? FromEnvironment("CLICKHOUSE_USER", "default") : address.user;
  http->set_basic_auth(user, FromEnvironment("CLICKHOUSE_PASSWORD", ""));
  http->set_tcp_nodelay(true);
  http->set_connection_timeout(kLongestConnect);
  http->set_read_timeout(kLongestQuery);
  http->set_write_timeout(kLongestQuery);
  return http;
}

// False if a probe goes unanswered before `answer` comes. A probe reads a small table that every
// shard has a part of, since old servers ignore a query's `receive_timeout` for their shards.
bool WaitWhileAlive(const Answer& answer, const Address& address) {
  const std::string sql = "SELECT count() FROM " + NameOf(Table::kAttempts, address);
  const auto http = Connect(address);
  http->set_read_timeout(kLongestProbe);
  Answer probe = StartPost(*http, "/", sql);
  while (!ComesWithin(answer, kPauseBeforeAProbe)) {
    if (!ComesWithin(probe, {})) continue;
    if (!probe.get()) return false;  // A refusal is an answer too.
    probe = StartPost(*http, "/", sql);
  }
  const NoSigpipe no_sigpipe;
  http->stop();
  return true;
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

Client::Client(Address address) : address_(std::move(address)), http_(Connect(address_)) {}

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
  Answer answer = StartPost(*http_, httplib::append_query_params("/", parameters), body);
  if (!ComesWithin(answer, kPauseBeforeAProbe) && !WaitWhileAlive(answer, address_)) {
    const NoSigpipe no_sigpipe;
    Abort();
    return absl::UnavailableError(fmt::format(
        "ClickHouse at {}, or a shard of it, has stopped answering", address_.ToString()));
  }
  httplib::Result result = answer.get();
  if (!result) return NoAnswer(address_, result.error());
  if (result->status != 200) return Refusal(address_, *result);
  return std::move(result->body);
}

}  // namespace healthpill::store::clickhouse

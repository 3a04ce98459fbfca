// What needs no server. contract_test.cc and tests/live/test_clickhouse.py have the rest.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "service/store/clickhouse/client.h"

namespace healthpill::store::clickhouse {
namespace {

TEST(ClickHouseAddressTest, TakesWhatUsersType) {
  const std::vector<std::pair<std::string, std::string>> forms = {
      {"clickhouse://db1:8123/runs", "clickhouse://db1:8123/runs"},
      {" ClickHouse://DB1/Runs/ \n", "clickhouse://db1:8123/Runs"},
      {"db1:8124", "clickhouse://db1:8124/healthpill"},
      {"http://db1/", "clickhouse://db1:8123/healthpill"},
      {"https://me@corp@[::1]/a%2Fb?Cluster=c+d&batch_seconds=5",
       "clickhouses://me@corp@[::1]:8443/a%2Fb?cluster=c d"},
      {"clickhouses://db1/мои прогоны", "clickhouses://db1:8443/мои прогоны"}};
  for (const auto& [typed, clean] : forms) {
    EXPECT_EQ(Address::Parse(typed).value().ToString(), clean);
    EXPECT_EQ(Address::Parse(clean).value().ToString(), clean);
  }
  EXPECT_EQ(Address::Parse("db1:1?batch_seconds=0.5")->batch_time.count(), 0.5);
}

TEST(ClickHouseAddressTest, RefusesTheRestAndNeverRepeatsAPassword) {
  for (const char* url :
       {"clickhouse://me:hunter2@db1/runs", "me:hunter2@db1:8123", "db1:1?password=hunter2",
        "clickhouse://me:hunter2/x@db1", "clickhouse://me:hunter2"}) {
    const absl::Status status = Address::Parse(url).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << url;
    EXPECT_THAT(status.ToString(), testing::Not(testing::HasSubstr("hunter2")));
  }
  for (const char* url : {"", "logs", "/data/logs", "postgres://db1/x", "db1:0", "db1:99999",
                          "db1:1/a/b", "db1:1?batch_seconds=nan"}) {
    EXPECT_FALSE(Address::Parse(url).ok()) << url;
  }
}

TEST(QuoteTest, LeavesNothingThatCouldEndTheText) {
  EXPECT_EQ(Quote(std::string("a_1'\\`\0\xFF", 8)), R"('a_1\x27\x5C\x60\x00\xFF')");
  EXPECT_EQ(Quote("a`b", '`'), R"(`a\x60b`)");
  EXPECT_EQ(Quote(""), "''");
}

TEST(RowBinaryTest, AnAnswerThatIsCutShortIsNoticed) {
  std::string bytes;
  Append(bytes, int64_t{-2}, std::string(300, 'x'), std::optional<int64_t>());
  EXPECT_EQ(bytes.substr(7, 4), "\xFF\xAC\x02x");
  for (const size_t size : {bytes.size(), bytes.size() - 1, size_t{100}, size_t{3}}) {
    Rows rows(std::string_view(bytes).substr(0, size));
    rows.Int();
    rows.Text();
    rows.OptionalInt();
    EXPECT_TRUE(rows.empty());
    EXPECT_EQ(rows.is_torn(), size < bytes.size());
  }
}

}  // namespace
}  // namespace healthpill::store::clickhouse

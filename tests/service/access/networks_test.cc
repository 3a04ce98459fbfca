#include "service/access/networks.h"

#include <gtest/gtest.h>

namespace healthpill::access {
namespace {

TEST(NetworkTest, ContainsJustItsRange) {
  const auto contains = [](const char* network, const char* address) {
    return Network::Parse(network).value().Contains(address);
  };
  EXPECT_TRUE(contains(" 10.1.2.3/9 ", "10.127.255.255"));
  EXPECT_FALSE(contains("10.1.2.3/9", "10.128.0.0"));
  EXPECT_TRUE(contains("10.0.0.7", "::ffff:10.0.0.7"));
  EXPECT_FALSE(contains("10.0.0.7", "10.0.0.6"));
  EXPECT_TRUE(contains("0.0.0.0/0", "255.1.1.1"));
  EXPECT_FALSE(contains("0.0.0.0/0", "fd00::1"));
  EXPECT_TRUE(contains("[FE80::]/10", "fe80::1%eth0"));
  EXPECT_FALSE(contains("fd00::/8", "fc00::1"));
  EXPECT_FALSE(contains("::/0", "localhost"));
}

TEST(NetworkTest, RefusesWhatIsNoRange) {
  for (const char* text :
       {"", "10.0.0/8", "10.0.0.0/33", "10.0.0.0/", "10.0.0.0/-1", "::/129", "node7"}) {
    EXPECT_FALSE(Network::Parse(text).ok()) << text;
  }
}

}  // namespace
}  // namespace healthpill::access

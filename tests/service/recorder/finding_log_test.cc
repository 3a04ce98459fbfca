#include "service/recorder/finding_log.h"

#include <gmock/gmock.h>

namespace healthpill::recorder {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;

Finding Growth(const std::string& evidence, bool is_confirmed = false,
               std::optional<int64_t> last_step = std::nullopt) {
  return {
      .kind = "growth", .last_step = last_step, .is_confirmed = is_confirmed, .evidence = evidence};
}

TEST(FindingLogTest, OneThatEndsUnconfirmedAndUnsentLeavesNothing) {
  FindingLog log;
  log.Note(Growth("a"));
  log.Note(Growth("a", false, 3));
  EXPECT_FALSE(log.has_changes());
  EXPECT_THAT(log.All(), IsEmpty());
}

TEST(FindingLogTest, OnlyItsConfirmationIsNewsAndOnlyItsLatestEvidenceIsSent) {
  FindingLog log;
  EXPECT_FALSE(log.Note(Growth("a")));
  EXPECT_FALSE(log.has_news());
  EXPECT_TRUE(log.Note(Growth("b", true)));
  EXPECT_FALSE(log.Note(Growth("c", true)));
  EXPECT_TRUE(log.has_news());
  EXPECT_THAT(log.TakeChanges(), ElementsAre(Field(&Finding::evidence, "c")));
  log.Note(Growth("d", true));
  EXPECT_FALSE(log.has_news());
}

TEST(FindingLogTest, TheEndOfOneThatWasSentIsRepeatedUntilItIsStored) {
  FindingLog log;
  log.Note(Growth("a"));
  log.TakeChanges();
  log.NoteStored();
  log.Note(Growth("a", false, 3));
  EXPECT_TRUE(log.has_news());
  log.TakeChanges();
  log.SendAgain();
  EXPECT_THAT(log.TakeChanges(), ElementsAre(Field(&Finding::last_step, 3)));
  log.NoteStored();
  EXPECT_THAT(log.All(), IsEmpty());
}

}  // namespace
}  // namespace healthpill::recorder

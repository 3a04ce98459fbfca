#include "service/ingest/files/contents.h"

#include <algorithm>
#include <utility>

#include "service/model/step_counts.h"

namespace healthpill::files {
namespace {

// So that what a file claims cannot cost more than what it holds. Steps compress well, but not so.
constexpr uint64_t kMostStepsInAByte = 4;
constexpr int64_t kMostRecordsInAStep = int64_t{1} << 24;

bool IsSound(const v1::Section& section, uint64_t next_begin) {
  if (section.begin() >= section.end() || section.end() > next_begin) return false;
  uint64_t steps_left = (section.end() - section.begin()) * kMostStepsInAByte;
  for (const v1::StepRange& range : section.steps()) {
    if (range.count() < 1 || std::cmp_greater(range.count(), steps_left) ||
        range.step().number() > INT64_MAX - (range.count() - 1) || range.bad_records() < 0 ||
        range.bad_records() > range.records() || range.records() > kMostRecordsInAStep ||
        (range.pattern() & ~StepCounts::kPatternBits) != 0) {
      return false;
    }
    steps_left -= range.count();
  }
  uint64_t least = section.begin();
  return std::ranges::all_of(section.note_offsets(), [&](uint64_t offset) {
    return offset >= std::exchange(least, offset + 1) && offset < section.end();
  });
}

}  // namespace

std::vector<v1::Section> ReadContents(FrameReader& frames) {
  v1::Batch batch;
  const std::optional<uint64_t> last = frames.ReadLast(batch).value_or(std::nullopt);
  if (!last) return {};
  std::vector<v1::Section> sections;
  for (uint64_t offset = batch.has_contents() ? *last : batch.contents_offset(), later = *last + 1;
       offset != 0; later = std::exchange(offset, batch.contents_offset())) {
    if (offset >= later) return {};
    const absl::StatusOr<Piece> piece = frames.Read(offset, batch);
    if (!piece.ok() || piece->kind != Piece::Kind::kBatch || !batch.has_contents()) return {};
    auto& listed = *batch.mutable_contents()->mutable_sections();
    for (int i = listed.size(); i-- > 0;) {
      if (!IsSound(listed[i], sections.empty() ? offset : sections.back().begin())) return {};
      sections.push_back(std::move(listed[i]));
    }
  }
  if (sections.empty() || sections.back().begin() != 0) return {};
  std::ranges::reverse(sections);
  return sections;
}

}  // namespace healthpill::files

#include "service/recorder/file_layout.h"

#include <tuple>
#include <utility>

#include "absl/hash/hash.h"
#include "service/recorder/frame.h"
#include "service/recorder/wire.h"

namespace healthpill::recorder {
namespace {

// A reader decodes a whole section to get one step.
constexpr int64_t kSectionBytes = 32 << 10;
constexpr size_t kRowsInAFrame = 512;  // It has whole parts, and so may have more.
constexpr size_t kMostContentsBytes = 1 << 20;
constexpr size_t kStatusBytes = 2048;

// Joins the parts of each step, and then the steps that are alike.
std::vector<StepRange> Joined(const std::vector<StepRange>& parts) {
  std::vector<StepRange> steps;
  for (StepRange part : parts) {
    if (!steps.empty() && steps.back().first == part.first && !steps.back().is_summary &&
        !part.is_summary) {
      part.counts.Add(steps.back().counts);
      steps.pop_back();
    }
    steps.push_back(part);
  }
  const auto kind_of = [](const StepRange& each) {
    return std::tie(each.outcome, each.is_light, each.is_summary, each.counts);
  };
  std::vector<StepRange> ranges;
  for (const StepRange& step : steps) {
    StepRange* last = ranges.empty() ? nullptr : &ranges.back();
    if (last != nullptr && step.first > last->first && kind_of(*last) == kind_of(step) &&
        step.first - 1 == last->first + (last->count - 1)) {
      ++last->count;
    } else {
      ranges.push_back(step);
    }
  }
  return ranges;
}

}  // namespace

FileLayout::FileLayout(const Trainer& trainer) : introduction_(EncodeTrainer(trainer)) {}

std::string FileLayout::Begin() {
  std::string bytes;
  AddFrame(introduction_, /*has_notes=*/true, bytes);
  status_offset_ = size_;
  bytes += StatusFrame({}, {});
  size_ = std::ssize(bytes);
  return bytes;
}

std::string FileLayout::StatusFrame(LastWord word, const std::vector<std::string>& losses) {
  const auto frame = [&] {
    const std::string status = EncodeFileStatus(word.drops, word.is_closing, losses, word.failure);
    return FrameOf(status, kStatusBytes);
  };
  if (word.failure && frame().size() > kStatusBytes) {  // Its texts are the user's.
    const Record& origin = word.failure->origin;
    word.failure = {{.step = origin.step, .role = origin.role}, word.failure->is_divergence};
  }
  return frame();
}

std::string FileLayout::Append(const Shipment& shipment) {
  std::string bytes;
  EndSectionIfFull(bytes);
  if (!shipment.notes.empty()) AddFrame(shipment.notes, /*has_notes=*/true, bytes);
  std::string batch;
  size_t rows = 0;
  bool has_notes = false;
  for (const auto& part : shipment.parts) {
    if (rows >= kRowsInAFrame) {
      AddFrame(std::exchange(batch, {}), std::exchange(has_notes, false), bytes);
      EndSectionIfFull(bytes);
      rows = 0;
    }
    batch += EncodePart(*part);
    rows += part->rows.size();
    has_notes |= List(*part);
  }
  // A reader takes the status from the file's last frame.
  AddFrame(batch + shipment.status, has_notes, bytes);
  return bytes;
}

void FileLayout::StopListing() {
  is_listing_ = false;
  contents_.clear();
}

void FileLayout::AddFrame(const std::string& batch, bool has_notes, std::string& bytes) {
  if (has_notes) section_.note_offsets.push_back(size_);
  const int64_t contents_offset = contents_.empty() ? 0 : contents_.back().offset;
  const std::string frame =
      FrameOf(EncodeTime(NowInMicroseconds()) + EncodeContentsOffset(contents_offset) + batch);
  bytes += frame;
  size_ += std::ssize(frame);
}

void FileLayout::EndSectionIfFull(std::string& bytes) {
  if (!is_listing_) section_ = {};
  if (!is_listing_ || size_ - section_.begin < kSectionBytes) return;
  section_.end = size_;
  section_.steps = Joined(section_.steps);
  Contents contents{EncodeContents(section_), 1, size_};
  while (!contents_.empty() && contents_.back().sections == contents.sections &&
         contents_.back().encoded.size() + contents.encoded.size() <= kMostContentsBytes) {
    contents.encoded.insert(0, contents_.back().encoded);
    contents.sections *= 2;
    contents_.pop_back();
  }
  // With the trainer, so that the file can be read without its first frame.
  const bool names_trainer = contents_.empty();
  AddFrame((names_trainer ? introduction_ : "") + contents.encoded, /*has_notes=*/false, bytes);
  contents_.push_back(std::move(contents));
  section_ = {.begin = size_};
}

// Lists the part in its section. Returns whether it has more to tell than that list does.
bool FileLayout::List(const Part& part) {
  StepRange& range = section_.steps.emplace_back(
      StepRange{part.step, 1, part.outcome, part.is_light, part.summary.has_value()});
  bool has_notes = !part.answers.empty() || part.trend.divergence ||
                   part.outcome == Outcome::kHalted || part.outcome == Outcome::kLeftOver ||
                   part.outcome == Outcome::kDropped;
  for (const Row& row : part.rows) {
    const auto* reading = std::get_if<Reading>(&row.reading);
    if (reading == nullptr || !ParseDType(reading->dtype) || row.name->empty() ||
        row.name->size() > kMaxNameBytes) {
      has_notes = true;  // It gets no record.
      continue;
    }
    has_notes |= IsNew(absl::HashOf(*row.name, row.role, reading->dtype, reading->device));
    ++range.counts.records;
    if (const Kinds kinds = reading->pill ? KindsIn(reading->pill->known()) : 0; kinds != 0) {
      range.counts.AddBad({.tensor = *row.name, .role = row.role}, kinds);
    }
  }
  if (const std::optional<Summary>& summary = part.summary) {
    const std::array has = {summary->inputs_digest != 0, summary->gradient_norm != 0,
                            summary->weights_digest != 0};
    range.counts.records += std::ranges::count(has, true);
    has_notes |= IsNew(absl::HashOf(has));
  }
  return has_notes;
}

bool FileLayout::IsNew(size_t tensor_hash) {
  if (tensors_.size() < kMaxTensors) return tensors_.insert(tensor_hash).second;
  return !tensors_.contains(tensor_hash);
}

}  // namespace healthpill::recorder

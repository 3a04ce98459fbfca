#include "service/analysis/origin.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "kernels/status_macros.h"
#include "service/analysis/why.h"

namespace healthpill::analysis {
namespace {

// A feed and a tensor from another device have names of TensorFlow's making.
std::string NameInUsersGraph(std::string node) {
  RE2::Replace(&node, R"(/_\d+$)", "");
  RE2::Replace(&node, R"(^_arg_(.*)_\d+_\d+$)", R"(\1)");
  return node;
}

bool IsLibrary(const Frame& frame) {
  return absl::StrContains(frame.file, "site-packages/") ||
         absl::StrContains(frame.file, "dist-packages/") || frame.file.starts_with('<');
}

std::vector<std::string> BlindSpots(const Attempt& attempt, const Snapshot& now,
                                    const Origin& origin) {
  const bool has_edges = !origin.op.empty();
  const auto hidden = [&](const Input& input) {
    const Node* producer = now.flow()->Producer(input.tensor);
    return !input.record && !now.coverage().Sees(input.tensor) &&
           (producer == nullptr || producer->op != "Const");
  };
  // Bad state was written by the step before, from tensors of which we know nothing.
  const bool is_state = IsState(origin.record.role);
  const bool inputs_hidden = std::ranges::any_of(origin.inputs, hidden);
  std::vector<std::string> spots;
  if (attempt.every > 1 && (is_state || !has_edges)) {
    spots.push_back(
        fmt::format("only one iteration in {} was watched; serve with --every 1", attempt.every));
  }
  if (!attempt.watch.empty() && (is_state || !has_edges || inputs_hidden)) {
    spots.push_back(fmt::format("only tensors that match {:?} were watched; serve without --watch",
                                attempt.watch));
  } else if (inputs_hidden) {
    spots.emplace_back("the trainer does not send all of its inputs; widen the trainer's watch_fn");
  }
  return spots;
}

}  // namespace

absl::StatusOr<std::optional<SourceLine>> FindSourceLine(store::Reader& reader,
                                                         const store::StoredAttempt& attempt,
                                                         const std::string& node) {
  HP_ASSIGN_OR_RETURN(const std::vector<Frame> frames,
                      reader.Frames(attempt, NameInUsersGraph(node)));
  auto frame = std::find_if_not(frames.rbegin(), frames.rend(), IsLibrary);
  // The user's own code may be installed too. TensorFlow sends the source of all but its own.
  if (frame == frames.rend()) {
    frame = std::find_if_not(frames.rbegin(), frames.rend(), [](const Frame& each) {
      return absl::StrContains(each.file, "tensorflow/");
    });
  }
  if (frame == frames.rend()) return std::nullopt;

  HP_ASSIGN_OR_RETURN(const std::optional<std::string> text, reader.Source(attempt, frame->file));
  const std::vector<std::string> lines = absl::StrSplit(text.value_or(""), '\n');
  SourceLine source{frame->file, frame->line};
  if (frame->line >= 1 && frame->line <= std::ssize(lines)) {
    source.text = std::string(absl::StripAsciiWhitespace(lines[frame->line - 1]));
  }
  return source;
}

std::vector<Input> InputsOf(const Snapshot& now, const Node& node, int64_t order) {
  std::vector<Input> inputs;
  for (const std::string& tensor : node.inputs) {
    const Record* record = now.Nearest(tensor, order);
    inputs.push_back({tensor, record != nullptr ? std::optional(*record) : std::nullopt});
  }
  return inputs;
}

absl::StatusOr<Origin> Explain(store::Reader& reader, const store::StoredAttempt& attempt,
                               const Snapshot& now, const Record& record) {
  Origin origin{.attempt = attempt, .step = now.step(), .record = record};
  if (const Node* node = now.NodeOf(record)) {
    origin.op = node->op;
    origin.inputs = InputsOf(now, *node, record.order);
  }
  HP_ASSIGN_OR_RETURN(origin.source,
                      FindSourceLine(reader, attempt, std::string(WithoutSlot(record.tensor))));
  origin.blind_spots = BlindSpots(attempt, now, origin);
  if (origin.blind_spots.empty()) origin.why = Why(origin, now.is_first());
  return origin;
}

}  // namespace healthpill::analysis

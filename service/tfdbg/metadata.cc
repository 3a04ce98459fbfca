#include "service/tfdbg/metadata.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace healthpill::tfdbg {

using nlohmann::json;

absl::StatusOr<StepMetadata> ParseStepMetadata(const std::string& text) try {
  const json fields = json::parse(text);
  StepMetadata metadata;
  metadata.session_run_index = fields.at("session_run_index").get<int64_t>();
  metadata.executor_step_index = fields.value("executor_step_index", metadata.session_run_index);
  // Wrappers always send -1, and hooks always 0.
  if (const auto step = fields.value("global_step", int64_t{0}); step > 0) {
    metadata.global_step = step;
  }
  json signature;
  for (const char* key : {"input_names", "output_names", "target_nodes"}) {
    signature[key] = fields.value(key, std::vector<std::string>());
  }
  metadata.signature = signature.dump();
  metadata.grpc_path = fields.value("grpc_path", "");
  return metadata;
} catch (const json::exception& error) {
  return absl::InvalidArgumentError(
      fmt::format("a step's metadata is malformed: {}", error.what()));
}

absl::StatusOr<ChunkMetadata> ParseChunkMetadata(const std::string& text) try {
  if (text.empty()) return ChunkMetadata{};
  const json fields = json::parse(text);
  ChunkMetadata metadata{.device = fields.value("device", ""),
                         .index = fields.value("chunkIndex", int64_t{0}),
                         .chunks = fields.value("numChunks", int64_t{1})};
  if (metadata.index < 0 || metadata.index >= metadata.chunks) {
    return absl::InvalidArgumentError(
        fmt::format("it claims to be chunk {} of {}", metadata.index, metadata.chunks));
  }
  return metadata;
} catch (const json::exception& error) {
  return absl::InvalidArgumentError(
      fmt::format("its chunk's metadata is malformed: {}", error.what()));
}

PathIdentity ParsePath(std::string_view path) {
  static const LazyRE2 kRank = {R"((?i)rank[-_= ]?(\d+))"};
  std::vector<std::string> parts = absl::StrSplit(std::string(path), '/', absl::SkipWhitespace());
  for (std::string& part : parts) absl::StripAsciiWhitespace(&part);
  PathIdentity identity;
  if (int64_t rank = 0; !parts.empty() && RE2::FullMatch(parts.back(), *kRank, &rank)) {
    identity.rank = rank;
    parts.pop_back();
  }
  identity.run = absl::StrJoin(parts, "/");
  return identity;
}

}  // namespace healthpill::tfdbg

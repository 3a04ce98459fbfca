#include "service/tfdbg/sources.h"

#include "absl/strings/str_join.h"
#include "proto/tensorflow/debug_service.pb.h"
#include "service/tfdbg/event.h"

namespace healthpill::tfdbg {
namespace {

std::vector<Frame> ToFrames(const tensorflow::CodeDef& code,
                            const google::protobuf::Map<int64_t, std::string>& strings) {
  const auto text = [&](int64_t id) {
    return strings.contains(id) ? strings.at(id) : std::string();
  };
  std::vector<Frame> frames;
  for (const auto& trace : code.traces()) {
    frames.push_back({text(trace.file_id()), trace.lineno(), text(trace.function_id())});
  }
  return frames;
}

}  // namespace

absl::StatusOr<std::vector<Entry>> ReadTracebacks(SliceReader call_traceback) {
  tensorflow::CallTraceback call;
  if (!call.ParseFromString(ToString(call_traceback))) {
    return absl::InvalidArgumentError("tracebacks are not a well-formed CallTraceback");
  }
  std::vector<Entry> entries;
  entries.emplace_back(
      Traceback{.frames = ToFrames(call.origin_stack(), call.origin_id_to_string())});
  for (const auto& op : call.graph_traceback().log_entries()) {
    entries.emplace_back(
        Traceback{op.name(), ToFrames(op.code_def(), call.graph_traceback().id_to_string())});
  }
  return entries;
}

absl::StatusOr<std::vector<Entry>> ReadSourceFiles(SliceReader debugged_source_files) {
  tensorflow::DebuggedSourceFiles files;
  if (!files.ParseFromString(ToString(debugged_source_files))) {
    return absl::InvalidArgumentError("source files are not well-formed DebuggedSourceFiles");
  }
  std::vector<Entry> entries;
  for (const auto& file : files.source_files()) {
    entries.emplace_back(SourceFile{file.file_path(), absl::StrJoin(file.lines(), "\n")});
  }
  return entries;
}

}  // namespace healthpill::tfdbg

// The most that a server takes. Each is far above real use, and docs/limits.md lists them all.
#pragma once

#include <cstddef>

namespace healthpill {

inline constexpr size_t kMaxNameBytes = 4096;  // Of a tensor, a device, a run or a path.
inline constexpr size_t kMaxDimensions = 254;  // TensorFlow's own limit.

// What the parsers of TensorFlow's protocol and of the debugger's commands take.
inline constexpr size_t kMaxGraphBytes = size_t{1} << 30;  // All chunks of one step's graphs.
inline constexpr size_t kMaxGraphsInFlight = 64;           // Begun and not ended, on one stream.
inline constexpr size_t kMaxMetadataBytes = 4 << 20;       // The JSON of a step or of a chunk.
inline constexpr size_t kMaxMetadataDepth = 32;
inline constexpr size_t kMaxSourceBytes = 16 << 20;     // Of one file.
inline constexpr size_t kMaxFileEventBytes = 64 << 20;  // Of one event in an events file.
inline constexpr size_t kMaxExpressionBytes = 8192;     // Of a slice or a condition.

// Once read, graphs, tracebacks and source files may take this many times their size on the wire,
// and the free bytes besides, but never more than the last.
inline constexpr size_t kMaxExpansion = 64;
inline constexpr size_t kFreeExpandedBytes = 1 << 20;
inline constexpr size_t kMaxExpandedBytes = size_t{1} << 30;

// What the ports take.
inline constexpr int kMaxMessageBytes = 256 << 20;  // Tensors come in chunks, but tracebacks whole.
inline constexpr int kMaxStreams = 4096;            // Open at once, of each protocol.
inline constexpr size_t kMaxTensorsInFlight = 1024;  // Begun and not ended, on one stream.
inline constexpr size_t kMaxTensors = 1'000'000;     // Distinct ones, of one trainer.
inline constexpr size_t kMaxBatchParts = 1'000'000;  // Within one native batch.
inline constexpr int kMaxRefusalsListed = 100;  // In an acknowledgement, which must stay small.
inline constexpr size_t kMaxHeaderBytes = 1 << 20;
inline constexpr size_t kMaxBodyBytes = 16 << 20;   // A form may name every node of a large graph.
inline constexpr size_t kMaxHttpConnections = 512;  // Answered at once. Others wait.

}  // namespace healthpill

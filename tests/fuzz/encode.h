// Writes protobuf's wire format by hand, so also what no generated class would write.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "kernels/slice_reader.h"

namespace healthpill::fuzz {

inline std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

inline std::string NumberField(uint64_t field, uint64_t value) {
  return Varint(field << 3) + Varint(value);
}

inline std::string BytesField(uint64_t field, const std::string& bytes) {
  return Varint(field << 3 | 2) + Varint(bytes.size()) + bytes;
}

inline std::string Repeated(const std::string& piece, size_t times) {
  std::string whole;
  for (size_t i = 0; i < times; ++i) whole += piece;
  return whole;
}

inline SliceReader Whole(const std::string& bytes) {
  return SliceReader(std::as_bytes(std::span(bytes)));
}

// The parts of TensorFlow's messages.

inline std::string ShapeField(size_t dimensions) {
  return BytesField(2, Repeated(BytesField(2, NumberField(1, 1)), dimensions));
}

inline std::string ValueField(const std::string& node_name, const std::string& tensor,
                              const std::string& json) {
  return BytesField(1, BytesField(7, node_name) + BytesField(8, tensor) +
                           BytesField(9, BytesField(1, BytesField(2, json))));
}

inline std::string NodeField(const std::string& name, const std::string& op,
                             const std::string& rest = "") {
  return BytesField(1, BytesField(1, name) + BytesField(2, op) + rest);
}

inline std::string TensorNameField(const std::string& name) {
  return BytesField(5, BytesField(1, "tensor_name") + BytesField(2, BytesField(2, name)));
}

// A CallTraceback's graph_traceback: one op, whose frames all name the same file by its id.
inline std::string OpLogField(const std::string& op, const std::string& file, size_t frames) {
  const std::string trace = BytesField(1, NumberField(2, 7) + NumberField(6, 1));
  return BytesField(5, BytesField(1, BytesField(1, op) + BytesField(4, Repeated(trace, frames))) +
                           BytesField(2, NumberField(1, 1) + BytesField(2, file)));
}

inline std::string FileField(const std::string& path, const std::string& line, size_t lines) {
  return BytesField(1, BytesField(2, path) + Repeated(BytesField(5, line), lines));
}

}  // namespace healthpill::fuzz

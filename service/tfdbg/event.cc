#include "service/tfdbg/event.h"

#include <algorithm>
#include <array>
#include <bit>

namespace healthpill::tfdbg {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

// A field's number and wire type, as they are joined on the wire.
constexpr uint64_t Tag(uint64_t number, WireType type) { return number << 3 | type; }

struct Field {
  uint64_t tag = 0;
  uint64_t number = 0;  // A varint's value, or a fixed field's bits.
  SliceReader bytes;
};

bool ReadVarint(SliceReader& in, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && !in.empty(); shift += 7) {
    const auto byte = static_cast<uint64_t>(in.Next(1)[0]);
    value |= (byte & 0x7F) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

bool ReadFixed(SliceReader& in, size_t bytes, uint64_t& value) {
  if (in.size() < bytes) return false;
  in.CopyTo(std::as_writable_bytes(std::span(&value, 1)).first(bytes));
  return true;
}

bool ReadField(SliceReader& in, Field& field) {
  if (!ReadVarint(in, field.tag) || field.tag >> 3 == 0) return false;
  switch (field.tag & 7) {
    case kVarint:
      return ReadVarint(in, field.number);
    case kFixed64:
      return ReadFixed(in, 8, field.number);
    case kFixed32:
      return ReadFixed(in, 4, field.number);
    case kBytes:
      if (!ReadVarint(in, field.number) || field.number > in.size()) return false;
      field.bytes = in.Take(field.number);
      return true;
    default:
      return false;
  }
}

// Calls `visit` with each Field, until it or the message fails.
template <class Visitor>
bool Walk(SliceReader message, Visitor visit) {
  while (!message.empty()) {
    Field field;
    if (!ReadField(message, field) || !visit(field)) return false;
  }
  return true;
}

// The same for the fields that have one tag.
template <class Visitor>
bool WalkOnly(uint64_t tag, SliceReader message, Visitor visit) {
  return Walk(message, [&](const Field& field) { return field.tag != tag || visit(field); });
}

bool ReadShape(SliceReader shape, Event& event) {
  return WalkOnly(Tag(2, kBytes), shape, [&](const Field& dim) {
    event.shape.push_back(0);
    return WalkOnly(Tag(1, kVarint), dim.bytes, [&](const Field& size) {
      event.shape.back() = static_cast<int64_t>(size.number);
      return true;
    });
  });
}

// TensorProto's half_val, float_val and so on, packed or not.
bool ListsNumbers(uint64_t tag) {
  constexpr std::array<uint64_t, 11> kNumbers = {5, 6, 7, 9, 10, 11, 12, 13, 16, 17, 18};
  return std::find(kNumbers.begin(), kNumbers.end(), tag >> 3) != kNumbers.end();
}

bool ReadTensor(SliceReader tensor, Event& event) {
  return Walk(tensor, [&](const Field& field) {
    switch (field.tag) {
      case Tag(1, kVarint):
        event.dtype = static_cast<int32_t>(field.number);
        return true;
      case Tag(2, kBytes):
        return ReadShape(field.bytes, event);
      case Tag(4, kBytes):
        event.payload = field.bytes;
        return true;
      default:
        event.has_listed_numbers |= ListsNumbers(field.tag);
        return true;
    }
  });
}

bool ReadPluginJson(SliceReader metadata, Event& event) {
  return WalkOnly(Tag(1, kBytes), metadata, [&](const Field& plugin_data) {
    return WalkOnly(Tag(2, kBytes), plugin_data.bytes, [&](const Field& content) {
      event.plugin_json = ToString(content.bytes);
      return true;
    });
  });
}

bool ReadSummaryValue(SliceReader value, Event& event) {
  ++event.values;
  return Walk(value, [&](const Field& field) {
    switch (field.tag) {
      case Tag(7, kBytes):
        event.node_name = ToString(field.bytes);
        return true;
      case Tag(8, kBytes):
        return ReadTensor(field.bytes, event);
      case Tag(9, kBytes):
        return ReadPluginJson(field.bytes, event);
      default:
        return true;
    }
  });
}

Event::Kind KindOf(uint64_t tag) {
  switch (tag) {
    case Tag(4, kBytes):
      return Event::Kind::kGraphChunk;
    case Tag(5, kBytes):
      return Event::Kind::kTensorChunk;
    case Tag(6, kBytes):
      return Event::Kind::kMetadata;
    default:
      return Event::Kind::kOther;
  }
}

bool ReadBody(const Field& field, Event& event) {
  if (field.tag == Tag(1, kFixed64)) event.wall_time_us = std::bit_cast<double>(field.number);
  if (field.tag == Tag(2, kVarint)) event.step = static_cast<int64_t>(field.number);
  switch (KindOf(field.tag)) {
    case Event::Kind::kGraphChunk:
      event.payload = field.bytes;
      return true;
    case Event::Kind::kTensorChunk:
      return WalkOnly(Tag(1, kBytes), field.bytes,
                      [&](const Field& value) { return ReadSummaryValue(value.bytes, event); });
    case Event::Kind::kMetadata:
      return WalkOnly(Tag(2, kBytes), field.bytes, [&](const Field& text) {
        event.payload = text.bytes;
        return true;
      });
    default:
      return true;
  }
}

}  // namespace

absl::Status ReadEvent(SliceReader message, Event& event) {
  while (!message.empty()) {
    Field field;
    const bool whole = ReadField(message, field);
    // Even a field that is cut short tells whether its sender waits for a reply.
    if (const Event::Kind kind = KindOf(field.tag);
        kind != Event::Kind::kOther && kind != event.kind) {
      // A oneof: the last one counts.
      event = {.kind = kind, .wall_time_us = event.wall_time_us, .step = event.step};
    }
    if (!whole || !ReadBody(field, event)) {
      return absl::InvalidArgumentError("the message is not a well-formed Event");
    }
  }
  return absl::OkStatus();
}

std::string ToString(SliceReader bytes) {
  std::string text(bytes.size(), '\0');
  bytes.CopyTo(std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace healthpill::tfdbg

#include "service/store/columns.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "service/model/json.h"

namespace healthpill::store {

std::string EncodeShape(const Shape& shape) { return fmt::to_string(fmt::join(shape, ",")); }

Shape DecodeShape(const std::string& text) {
  Shape shape;
  shape.reserve(text.empty() ? 0 : 1 + std::ranges::count(text, ','));
  const char* end = text.data() + text.size();
  for (const char* at = text.data(); at < end; ++at) {
    at = std::from_chars(at, end, shape.emplace_back()).ptr;
  }
  return shape;
}

std::string EncodeShard(const std::optional<Shard>& shard) {
  if (!shard) return "";
  Shape numbers = {shard->index, shard->count};
  numbers.insert(numbers.end(), shard->whole.begin(), shard->whole.end());
  return EncodeShape(numbers);
}

std::optional<Shard> DecodeShard(const std::string& text) {
  const Shape numbers = DecodeShape(text);
  if (numbers.size() < 2) return std::nullopt;
  return Shard{numbers[0], numbers[1], {numbers.begin() + 2, numbers.end()}};
}

std::string EncodeNames(const std::vector<std::string>& names) { return Dump(names); }

std::vector<std::string> DecodeNames(const std::string& text) { return Json::parse(text); }

std::string EncodeFrames(const std::vector<Frame>& frames) {
  Json list = Json::array();
  for (const Frame& frame : frames) {
    list.push_back(Json::array({frame.file, frame.line, frame.function}));
  }
  return Dump(list);
}

std::vector<Frame> DecodeFrames(const std::string& text) {
  std::vector<Frame> frames;
  for (const Json& frame : Json::parse(text)) {
    frames.push_back({frame.at(0), frame.at(1), frame.at(2)});
  }
  return frames;
}

}  // namespace healthpill::store

#include "service/debugger/value_formats.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <vector>

namespace healthpill::debugger {
namespace {

constexpr int64_t kMostElementsInFull = 1000;
constexpr int64_t kEdgeItems = 3;
constexpr size_t kMostTextBytes = 1 << 20;  // Six items on each of many axes are still too many.

std::string NumberText(const Number& number, DType dtype) {
  const auto* real = std::get_if<double>(&number);
  if (real == nullptr)
    return std::visit([](auto integer) { return fmt::to_string(integer); }, number);
  if (std::isnan(*real)) return "nan";
  return ValueBytes(dtype) == sizeof(double) ? fmt::to_string(*real)
                                             : fmt::to_string(static_cast<float>(*real));
}

// NOLINTNEXTLINE(misc-no-recursion): one level for each dimension.
void AppendText(const Value& value, size_t depth, bool abridged, std::string& text) {
  const Shape& shape = value.shape();
  if (shape.empty()) {
    text += ElementText(value, 0);
    return;
  }
  const std::string separator =
      shape.size() == 1 ? ", "
                        : "," + std::string(shape.size() - 1, '\n') + std::string(depth + 1, ' ');
  text += '[';
  for (int64_t index = 0; index < shape[0]; ++index) {
    if (index > 0) text += separator;
    if (text.size() > kMostTextBytes) {
      text += "...";
      break;
    }
    if (abridged && index == kEdgeItems && shape[0] > 2 * kEdgeItems) {
      text += "..." + separator;
      index = shape[0] - kEdgeItems;
    }
    AppendText(value.Row(index), depth + 1, abridged, text);
  }
  text += ']';
}

bool IsWidened(DType dtype) { return dtype >= DType::kBFloat16 && dtype <= DType::kFloat8E5M2FNUZ; }

std::string NpyType(DType dtype) {
  if (IsWidened(dtype)) return "<f4";
  const bool is_unsigned = Name(dtype).find("uint") != std::string_view::npos;
  const char kind = dtype == DType::kBool ? 'b'
                    : IsComplex(dtype)    ? 'c'
                    : IsFloating(dtype)   ? 'f'
                    : is_unsigned         ? 'u'
                                          : 'i';
  return fmt::format("<{}{}", kind, ElementBytes(dtype));
}

}  // namespace

std::string ElementText(const Value& value, int64_t n) {
  const DType dtype = value.dtype();
  std::string text = NumberText(value.At(n), dtype);
  if (dtype == DType::kBool) return text == "0" ? "False" : "True";
  if (!IsComplex(dtype)) return text;
  const std::string imaginary = NumberText(value.At(n, /*imaginary=*/true), dtype);
  return fmt::format("{}{}{}j", text, imaginary.starts_with('-') ? "" : "+", imaginary);
}

std::string ToText(const Value& value) {
  if (value.size() == 0) return "[]";
  std::string text;
  AppendText(value, 0, value.size() > kMostElementsInFull, text);
  return text;
}

std::string ToNpy(const Value& value) {
  constexpr std::string_view kMagicAndVersion("\x93NUMPY\x01\x00", 8);
  constexpr size_t kAlignment = 64;
  const DType dtype = value.dtype();
  std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{})}}", NpyType(dtype),
                  fmt::join(value.shape(), ", "), value.shape().size() == 1 ? "," : "");
  const size_t unpadded = kMagicAndVersion.size() + sizeof(uint16_t) + header.size() + 1;
  header += std::string((kAlignment - unpadded % kAlignment) % kAlignment, ' ') + '\n';

  std::string file(kMagicAndVersion);
  const auto append = [&](auto item) {
    file.append(reinterpret_cast<const char*>(&item), sizeof item);
  };
  append(static_cast<uint16_t>(header.size()));
  file += header;
  const int64_t size = value.size();
  file.reserve(file.size() + size * (IsWidened(dtype) ? sizeof(float) : ElementBytes(dtype)));
  for (int64_t n = 0; n < size; ++n) {
    if (IsWidened(dtype)) {
      append(static_cast<float>(std::get<double>(value.At(n))));
    } else if (dtype == DType::kInt4 || dtype == DType::kUInt4) {
      append(std::visit([](auto number) { return static_cast<int8_t>(number); }, value.At(n)));
    } else {
      file.append(reinterpret_cast<const char*>(value.BytesAt(n).data()), ElementBytes(dtype));
    }
  }
  return file;
}

}  // namespace healthpill::debugger

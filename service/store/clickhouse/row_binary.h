// ClickHouse's RowBinary: fields one after another, little-endian, with no names or types.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace healthpill::store::clickhouse {

static_assert(std::endian::native == std::endian::little);

// A field's type in C++ must be as wide as its column's. An optional one is Nullable.
template <class Field>
void AppendField(std::string& rows, const Field& field) {
  if constexpr (std::is_arithmetic_v<Field>) {
    rows.append(reinterpret_cast<const char*>(&field), sizeof field);
  } else if constexpr (std::is_convertible_v<Field, std::string_view>) {
    const std::string_view text = field;
    size_t size = text.size();
    for (; size >= 0x80; size >>= 7) rows.push_back(static_cast<char>(size | 0x80));
    rows.push_back(static_cast<char>(size));
    rows.append(text);
  } else {
    AppendField(rows, !field.has_value());
    if (field) AppendField(rows, *field);
  }
}

template <class... Fields>
void Append(std::string& rows, const Fields&... fields) {
  (AppendField(rows, fields), ...);
}

// Reads from left to right. Past the end, fields are zero and `is_torn` is set.
class Rows {
 public:
  explicit Rows(std::string_view bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }
  bool is_torn() const { return is_torn_; }

  uint8_t Byte() { return Number<uint8_t>(); }
  bool Flag() { return Byte() != 0; }
  int64_t Int() { return Number<int64_t>(); }
  uint64_t Unsigned() { return Number<uint64_t>(); }
  double Real() { return Number<double>(); }

  std::string Text() {
    uint64_t size = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = Byte();
      size |= (byte & 0x7F) << shift;
      if (byte < 0x80) break;
    }
    return std::string(Take(size));
  }

  std::optional<bool> OptionalFlag() { return Flag() ? std::nullopt : std::optional(Flag()); }
  std::optional<int64_t> OptionalInt() { return Flag() ? std::nullopt : std::optional(Int()); }
  std::optional<std::string> OptionalText() {
    return Flag() ? std::nullopt : std::optional(Text());
  }

 private:
  std::string_view Take(size_t size) {
    is_torn_ |= size > bytes_.size();
    const std::string_view taken = bytes_.substr(0, size);
    bytes_.remove_prefix(taken.size());
    return taken;
  }

  template <class T>
  T Number() {
    T number{};
    const std::string_view taken = Take(sizeof number);
    if (!is_torn_) taken.copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string_view bytes_;
  bool is_torn_ = false;
};

}  // namespace healthpill::store::clickhouse

#include "service/debugger/value.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/format.h"
#include "kernels/status_macros.h"
#include "service/debugger/slice.h"

namespace healthpill::debugger {

Value::Value(DType dtype, Shape shape, std::span<const std::byte> bytes)
    : dtype_(dtype), shape_(std::move(shape)), strides_(shape_.size()), bytes_(bytes) {
  auto stride = static_cast<int64_t>(bytes.empty() ? 0 : ElementBytes(dtype));
  for (size_t axis = shape_.size(); axis-- > 0; stride *= shape_[axis]) strides_[axis] = stride;
}

int64_t Value::size() const {
  if (std::ranges::count(shape_, 0) > 0) return 0;
  int64_t size = 1;
  for (const int64_t length : shape_) size *= length;
  return size;
}

absl::StatusOr<Value> Value::Sliced(const std::string& slice) const {
  HP_ASSIGN_OR_RETURN(const std::vector<Range> ranges, ParseSlice(slice, shape_));
  Value part = *this;
  part.shape_.clear();
  part.strides_.clear();
  for (size_t axis = 0; axis < ranges.size(); ++axis) {
    const Range& range = ranges[axis];
    if (range.count > 0) part.offset_ += range.first * strides_[axis];
    if (range.is_index) continue;
    part.shape_.push_back(range.count);
    part.strides_.push_back(range.count > 1 ? range.step * strides_[axis] : 0);
  }
  return part;
}

Value Value::Row(int64_t index) const {
  Value row = *this;
  row.offset_ += index * strides_[0];
  row.shape_.erase(row.shape_.begin());
  row.strides_.erase(row.strides_.begin());
  return row;
}

std::span<const std::byte> Value::BytesAt(int64_t n) const {
  int64_t offset = offset_;
  for (size_t axis = shape_.size(); axis-- > 0; n /= shape_[axis]) {
    offset += n % shape_[axis] * strides_[axis];
  }
  return bytes_.subspan(offset, ElementBytes(dtype_));
}

Number Value::At(int64_t n, bool imaginary) const {
  const std::byte* bytes = BytesAt(n).data();
  return VisitFormat(dtype_, [&]<class Format>(Format) -> Number {
    typename Format::Stored bits;
    std::memcpy(&bits, bytes + (imaginary ? sizeof bits : 0), sizeof bits);
    if constexpr (Format::kFloating) {
      return static_cast<double>(Format::Decode(bits));
    } else if constexpr (std::is_signed_v<typename Format::Stored>) {
      return static_cast<int64_t>(Format::Decode(bits));
    } else {
      return static_cast<uint64_t>(Format::Decode(bits));
    }
  });
}

Shape Value::IndexOf(int64_t n) const {
  Shape index(shape_.size());
  for (size_t axis = shape_.size(); axis-- > 0; n /= shape_[axis]) index[axis] = n % shape_[axis];
  return index;
}

Value::NonFinite Value::FindNonFinite(size_t most) const {
  NonFinite found;
  const int64_t elements = IsFloating(dtype_) ? size() : 0;
  const auto is_finite = [&](int64_t n, bool imaginary) {
    return std::isfinite(std::get<double>(At(n, imaginary)));
  };
  for (int64_t n = 0; n < elements; ++n) {
    if (is_finite(n, false) && (!IsComplex(dtype_) || is_finite(n, true))) continue;
    if (found.first.size() < most) found.first.push_back(n);
    ++found.count;
  }
  return found;
}

}  // namespace healthpill::debugger

// Reads bytes that lie in several pieces, as they come off a socket, without joining them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

namespace healthpill {

using Slice = std::span<const std::byte>;

// A cursor, cheap to copy. It borrows the list of slices and their bytes.
class SliceReader {
 public:
  SliceReader() = default;
  explicit SliceReader(Slice only) : current_(only), size_(only.size()) {}
  explicit SliceReader(std::span<const Slice> slices) : next_(slices.data()) {
    for (const Slice& slice : slices) size_ += slice.size();
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // Consumes the next contiguous piece, of at least one byte and at most `limit`. Needs !empty().
  Slice Next(size_t limit = std::dynamic_extent) {
    while (current_.empty()) current_ = *next_++;
    const Slice piece = current_.first(std::min({limit, size_, current_.size()}));
    current_ = current_.subspan(piece.size());
    size_ -= piece.size();
    return piece;
  }

  // Consumes `bytes`, no more than size(), and returns a reader of them alone.
  SliceReader Take(size_t bytes) {
    SliceReader taken = *this;
    taken.size_ = bytes;
    while (bytes > 0) bytes -= Next(bytes).size();
    return taken;
  }

  // Consumes as many bytes as fill `out`, no more than size().
  void CopyTo(std::span<std::byte> out) {
    while (!out.empty()) {
      const Slice piece = Next(out.size());
      std::memcpy(out.data(), piece.data(), piece.size());
      out = out.subspan(piece.size());
    }
  }

 private:
  Slice current_;
  const Slice* next_ = nullptr;
  size_t size_ = 0;
};

}  // namespace healthpill

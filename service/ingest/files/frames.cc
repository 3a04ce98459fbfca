#include "service/ingest/files/frames.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

#include "kernels/status_macros.h"
#include "proto/healthpill/v1/collector.pb.h"
#include "service/ingest/native/batch.h"
#include "service/model/limits.h"

namespace healthpill::files {
namespace {

constexpr std::string_view kMagic = "\x89HP";
constexpr uint8_t kLatestVersion = 2;
constexpr uint64_t kSearchedAtOnce = 64 << 10;
constexpr uint64_t kMostDeflateRatio = 1032;

static_assert(std::endian::native == std::endian::little);

struct Header {
  std::array<char, 3> magic;
  uint8_t version;
  uint32_t payload_bytes;
  uint32_t message_bytes;
  uint32_t payload_crc;
  uint32_t header_crc;
};

uint32_t Crc(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::optional<Header> HeaderAtStartOf(std::string_view bytes) {
  if (bytes.size() < sizeof(Header) || !bytes.starts_with(kMagic)) return std::nullopt;
  Header header{};
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.header_crc != Crc(bytes.substr(0, offsetof(Header, header_crc)))) return std::nullopt;
  return header;
}

Piece::Kind Unpack(const Header& header, std::string_view payload, std::string& message,
                   v1::Batch& batch) {
  uLongf size = header.message_bytes;
  if (Crc(payload) != header.payload_crc || size > kMostDeflateRatio * payload.size())
    return Piece::Kind::kDamage;
  message.resize(size);
  if (uncompress(reinterpret_cast<Bytef*>(message.data()), &size,
                 reinterpret_cast<const Bytef*>(payload.data()), payload.size()) != Z_OK ||
      size != message.size()) {
    return Piece::Kind::kDamage;
  }
  if (size > kMaxBatchParts) {
    const absl::Status parts = native::CheckParts(SliceReader(std::as_bytes(std::span(message))));
    if (!parts.ok())
      return absl::IsResourceExhausted(parts) ? Piece::Kind::kTooLarge : Piece::Kind::kDamage;
  }
  return batch.ParseFromString(message) ? Piece::Kind::kBatch : Piece::Kind::kDamage;
}

}  // namespace

absl::StatusOr<Piece> FrameReader::Read(uint64_t offset, v1::Batch& batch) {
  const Piece tail{Piece::Kind::kTail, offset};
  if (offset + sizeof(Header) > size_) return tail;
  HP_RETURN_IF_ERROR(Load(offset, sizeof(Header)));
  const std::optional<Header> header = HeaderAtStartOf(bytes_);
  if (!header) return SkipToNextHeader(offset);
  if (header->version > kLatestVersion) {
    return absl::FailedPreconditionError(
        fmt::format("it has version {}, and this healthpill knows version {}; upgrade healthpill",
                    header->version, kLatestVersion));
  }
  const uint64_t end = offset + sizeof(Header) + header->payload_bytes;
  if (end > size_) return tail;
  if (std::max(header->payload_bytes, header->message_bytes) > kMaxMessageBytes) {
    return Piece{Piece::Kind::kTooLarge, end};
  }
  HP_RETURN_IF_ERROR(Load(offset + sizeof(Header), header->payload_bytes));
  return Piece{Unpack(*header, bytes_, message_, batch), end, header->header_crc};
}

absl::StatusOr<std::optional<uint64_t>> FrameReader::ReadLast(v1::Batch& batch) {
  for (uint64_t end = size_; end > 0;) {
    const uint64_t start = end - std::min(end, kSearchedAtOnce);
    HP_RETURN_IF_ERROR(Load(start, std::min(size_, end + sizeof(Header)) - start));
    const std::string searched = std::move(bytes_);
    for (size_t at = end - start; at > 0 && (at = searched.rfind(kMagic, at - 1)) < end - start;) {
      if (!HeaderAtStartOf(std::string_view(searched).substr(at))) continue;
      HP_ASSIGN_OR_RETURN(const Piece piece, Read(start + at, batch));
      if (piece.kind == Piece::Kind::kBatch) return start + at;
    }
    end = start;
  }
  return std::nullopt;
}

absl::Status FrameReader::Load(uint64_t offset, uint64_t size) {
  bytes_.resize(size);
  file_.seekg(static_cast<std::streamoff>(offset));
  if (file_.read(bytes_.data(), static_cast<std::streamsize>(size))) return absl::OkStatus();
  file_.clear();
  return absl::UnavailableError(fmt::format("it cannot be read at byte {}", offset));
}

// After a crash, a file may end in zeros where its last writes should be.
absl::StatusOr<Piece> FrameReader::SkipToNextHeader(uint64_t offset) {
  bool is_all_zero = true;
  for (uint64_t start = offset; start < size_; start += kSearchedAtOnce) {
    HP_RETURN_IF_ERROR(Load(start, std::min(size_ - start, kSearchedAtOnce + sizeof(Header))));
    const std::string_view bytes = bytes_;
    for (size_t at = bytes.find(kMagic); at != std::string_view::npos;
         at = bytes.find(kMagic, at + 1)) {
      if (HeaderAtStartOf(bytes.substr(at))) return Piece{Piece::Kind::kDamage, start + at};
    }
    is_all_zero &= bytes.find_first_not_of('\0') == std::string_view::npos;
  }
  return is_all_zero ? Piece{Piece::Kind::kTail, offset} : Piece{Piece::Kind::kDamage, size_};
}

}  // namespace healthpill::files

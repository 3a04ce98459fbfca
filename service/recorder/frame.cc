#include "service/recorder/frame.h"

#include <unistd.h>
#include <zlib.h>

#include <array>
#include <bit>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <new>

#include "service/model/record.h"

namespace healthpill::recorder {
namespace {

constexpr std::string_view kMagicAndVersion = "\x89HP\x02";

// Empty if the system does not say.
std::string PidSpace() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : boot + " " + space;
}

std::string Compress(std::string_view message) {
  uLongf size = compressBound(message.size());
  std::string payload(size, 0);
  const int result =
      compress2(reinterpret_cast<Bytef*>(payload.data()), &size,
                reinterpret_cast<const Bytef*>(message.data()), message.size(), Z_BEST_SPEED);
  if (result != Z_OK) throw std::bad_alloc();  // With room for the bound, nothing else can fail.
  payload.resize(size);
  return payload;
}

uint32_t Crc(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

void AppendNumber(uint32_t number, std::string& out) {
  static_assert(std::endian::native == std::endian::little);
  const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
  out.append(bytes.data(), bytes.size());
}

}  // namespace

Trainer InThisProcess(Trainer trainer) {
  trainer.start_time_us = NowInMicroseconds();
  trainer.pid = getpid();
  trainer.pid_space = PidSpace();
  return trainer;
}

std::string FrameOf(std::string_view batch, size_t least_bytes) {
  std::string payload = Compress(batch);
  if (kFrameHeaderBytes + payload.size() < least_bytes)
    payload.resize(least_bytes - kFrameHeaderBytes);
  std::string frame(kMagicAndVersion);
  AppendNumber(payload.size(), frame);
  AppendNumber(batch.size(), frame);
  AppendNumber(Crc(payload), frame);
  AppendNumber(Crc(frame), frame);
  return frame + payload;
}

}  // namespace healthpill::recorder

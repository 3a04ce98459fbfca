// Who a trainer is, and what it leaves out.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace healthpill::recorder {

// collector.proto explains the fields.
struct Trainer {
  std::string run;
  std::string fallback_run;
  int64_t rank = 0;
  int64_t ranks = 0;
  std::string id;
  int64_t every = 1;
  int64_t send_every = 1;
  std::string include;
  std::string host;
  std::string process;

  // These are for a rank's file only.
  int64_t start_time_us = 0;
  int32_t pid = 0;
  std::string pid_space;
  std::vector<std::pair<std::string, uint64_t>> earlier_files;  // Their ids and sizes.
};

}  // namespace healthpill::recorder

// One parser under the fuzzer. main.cc lists them all.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace healthpill::fuzz {

struct Target {
  void (*check)(const std::string& input);  // Aborts if a property fails.
  std::vector<std::string> seeds;
  bool is_protobuf = false;  // Then most mutations keep the lengths of nested fields right.
};

Target EventTarget();
Target GraphTarget();
Target SourcesTarget();
Target MetadataTarget();
Target SliceTarget();
Target ConditionTarget();
Target DumpsTarget();
Target EventsFileTarget();
Target RankFileTarget();

inline void Require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "This does not hold: %s\n", property);
  std::abort();
}

}  // namespace healthpill::fuzz

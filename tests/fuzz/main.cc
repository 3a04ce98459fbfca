// libFuzzer's entry points. FUZZ_TARGET names the target, whose seeds are written to the working
// folder if FUZZ_WRITE_SEEDS is set.
#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <random>

#include "tests/fuzz/target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace healthpill::fuzz {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
Target ChooseTarget() {
  const std::map<std::string, Target (*)()> targets = {
      {"condition", ConditionTarget},    {"dumps", DumpsTarget}, {"event", EventTarget},
      {"events_file", EventsFileTarget}, {"graph", GraphTarget}, {"metadata", MetadataTarget},
      {"rank_file", RankFileTarget},     {"slice", SliceTarget}, {"sources", SourcesTarget}};
  const char* name = std::getenv("FUZZ_TARGET");
  Require(name != nullptr && targets.contains(name), "FUZZ_TARGET names a target");
  Target target = targets.at(name)();
  if (std::getenv("FUZZ_WRITE_SEEDS") != nullptr) {
    for (size_t i = 0; i < target.seeds.size(); ++i) {
      std::ofstream("seed" + std::to_string(i), std::ios::binary) << target.seeds[i];
    }
  }
  return target;
}
// NOLINTEND(concurrency-mt-unsafe)

const Target& ChosenTarget() {
  static const Target kTarget = ChooseTarget();
  return kTarget;
}

// Goes down into a random field, and mutates it or a copy, which may get another number.
// NOLINTNEXTLINE(misc-no-recursion)
void MutateMessage(std::string& bytes, std::minstd_rand& random) {
  google::protobuf::UnknownFieldSet fields;
  if (random() % 6 != 0 && fields.ParseFromString(bytes) && !fields.empty()) {
    auto& field = *fields.mutable_field(static_cast<int>(random() % fields.field_count()));
    if (field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      std::string inner = field.length_delimited();
      MutateMessage(inner, random);
      if (random() % 4 == 0) {
        const int other = 1 + static_cast<int>(random() % 9);
        fields.AddLengthDelimited(random() % 2 == 0 ? field.number() : other, inner);
      } else {
        *field.mutable_length_delimited() = inner;
      }
      fields.SerializeToString(&bytes);
      return;
    }
  }
  const size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  ChosenTarget();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ChosenTarget().check(std::string(data, data + size));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  if (!ChosenTarget().is_protobuf) return LLVMFuzzerMutate(data, size, max_size);
  std::string bytes(data, data + size);
  std::minstd_rand random(seed);
  MutateMessage(bytes, random);
  bytes.resize(std::min(bytes.size(), max_size));
  std::ranges::copy(bytes, data);
  return bytes.size();
}

}  // namespace healthpill::fuzz

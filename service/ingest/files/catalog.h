// All that is known of a rank's file without its pills, and where those lie.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "service/ingest/files/decoder.h"
#include "service/ingest/files/step_list.h"
#include "service/rules/rule_set.h"

namespace healthpill::files {

// The same in all files. It is below 2^53, and leaves out the shard.
int64_t TensorId(const Record& record);

// What a store::Tensors has of it.
Record TensorOf(const Record& record);

// The tensors of all the files of one run. Thread-safe.
class TensorTable {
 public:
  void Add(int64_t id, const Record& record);
  void AddAllTo(store::Tensors& tensors) const;

 private:
  mutable std::mutex mutex_;
  store::Tensors tensors_;  // Guarded by mutex_.
};

struct Catalog {
  // A section is the least that is decoded to read a step.
  std::vector<ByteRange> sections;
  StepList steps;
  std::vector<ByteRange> outline_frames;  // Those with nodes or source.
  std::map<std::tuple<int64_t, std::string, std::string>, Fact> facts;  // By step first.
  std::map<std::tuple<int64_t, std::string, std::string, Role>, Finding> findings;
  std::vector<store::RejectGroup> rejects;
  std::vector<uint64_t> damage;  // Where each stretch of it begins.
};

// Keeps the catalog of one trainer's file, and reads only what is new as that grows. Thread-safe.
class Cataloger {
 public:
  // What the rules are to be shown before this step.
  using Recall = std::function<rules::EarlierSteps(int64_t step)>;

  explicit Cataloger(std::shared_ptr<TensorTable> tensors) : tensors_(std::move(tensors)) {}

  // Of the file as it is now. Adds to `done` as it goes, until that has risen by the file's size.
  std::shared_ptr<const Catalog> Update(const RankFile& file, const Recall& recall,
                                        std::atomic<uint64_t>& done);

 private:
  class Pass;

  // How far the file has been read.
  struct Progress {
    std::shared_ptr<const Catalog> catalog = std::make_shared<Catalog>();
    FileVersion version;
    uint64_t end = 0;
    uint64_t last_frame = 0;  // Its offset.
    uint32_t last_checksum = 0;
    bool had_read_error = false;
    std::unique_ptr<rules::RuleSet> rules;  // Unless the trainer has run them.
  };

  bool IsOutdated(const RankFile& file) const;

  const std::shared_ptr<TensorTable> tensors_;
  std::mutex mutex_;
  Progress progress_;  // Guarded by mutex_.
};

}  // namespace healthpill::files

// What a trainer says once, and not in each step: where its tensors come from, and its notes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "service/model/record.h"

namespace healthpill::recorder {

// collector.proto explains the fields, under Node.
struct OutlineNode {
  std::string name;
  std::string op;
  std::vector<std::string> inputs;
  std::vector<std::string> through;
  std::string file;
  int64_t line = 0;
  bool is_trained = false;
};

// Encoded batches, in a list that only grows, so that each reader needs only an index. Thread-safe.
class BatchLog {
 public:
  static constexpr size_t kMostInABatch = 4096;

  void Add(std::string batch);

  // Adds nothing, and returns false, if the latest batch with this key is the same.
  bool Update(const std::string& key, std::string batch);

  // Takes the place of the latest batch with this key, if no reader has had that. These keys are
  // apart from those of Update.
  void Supersede(const std::string& key, std::string batch);

  // Joins up to kMostInABatch from `next` on, and moves `next` past them.
  std::string Read(size_t& next) const;

  size_t size() const;

 private:
  mutable std::mutex mutex_;
  // All are guarded by mutex_. The maps have indices, by key.
  std::vector<std::string> batches_;
  std::unordered_map<std::string, size_t> latest_;
  std::unordered_map<std::string, size_t> to_supersede_;
  mutable size_t first_unread_ = 0;
};

struct Outline {
  BatchLog nodes;  // And their source files. A server that restarts needs them again.
  BatchLog notes;  // Such as blind spots. They are sent until they are stored.
};

}  // namespace healthpill::recorder

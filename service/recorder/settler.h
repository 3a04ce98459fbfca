// Parts wait here for their devices. Then they are settled, numbered and judged, in their order.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "service/recorder/part.h"
#include "service/recorder/triage.h"

namespace healthpill::recorder {

// Thread-safe. It never waits for a device.
class Settler {
 public:
  // Gets each part, one at a time, on whichever thread has settled it.
  using Consumer = std::function<void(const std::shared_ptr<Part>&, const Verdict&)>;

  Settler(bool has_light_steps, bool makes_summaries, Consumer consumer);

  void Recall(const rules::EarlierSteps& earlier);

  // Does not wait for another thread's settling.
  void Put(std::shared_ptr<Part> part);

  // Settles the parts whose pills have come. Returns whether that was all.
  bool SettleReady();

  // Settles all, with failures in place of the pills that have not come. So a hung GPU does not
  // take with it the pills that it has delivered.
  void GiveUp();

  // Of the first part that the consumer has yet to finish with.
  std::optional<int64_t> oldest_step() const;

 private:
  std::shared_ptr<Part> Oldest() const;

  // These need settling_.
  void SettleOldest(const std::shared_ptr<Part>& part);
  void AssignOrders(Part& part);
  bool IsRepetitive(const Cause& cause);

  const Consumer consumer_;

  std::mutex settling_;  // Guards the fields down to queue_mutex_, and is taken before that.
  Triage triage_;
  std::map<std::tuple<std::string, std::string, int64_t>, int64_t>
      causes_;  // By op, file and line.
  std::optional<int64_t> last_step_;
  std::optional<int64_t> highest_step_;
  int64_t next_order_ = 0;
  int64_t unused_order_ = 0;  // No step has had this one, or a higher one.

  mutable std::mutex queue_mutex_;
  std::deque<std::shared_ptr<Part>> queue_;  // Guarded by queue_mutex_.
};

}  // namespace healthpill::recorder

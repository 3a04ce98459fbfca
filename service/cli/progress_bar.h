// Shows a person how far some long work has got.
#pragma once

#include <chrono>
#include <optional>

#include "service/cli/terminal.h"

namespace healthpill::cli {

// It is drawn on the notes, if those go to a screen, once the work has taken half a second.
class ProgressBar {
 public:
  explicit ProgressBar(Terminal terminal) : terminal_(terminal) {}

  // A share of 1 ends the work, and erases the bar.
  void Show(double share);
  void Erase();

 private:
  const Terminal terminal_;
  std::optional<std::chrono::steady_clock::time_point> start_;
  std::optional<int> percent_;  // That is drawn.
};

}  // namespace healthpill::cli

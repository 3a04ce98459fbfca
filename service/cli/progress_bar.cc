#include "service/cli/progress_bar.h"

#include <fmt/format.h>

#include <string>
#include <utility>

namespace healthpill::cli {

void ProgressBar::Show(double share) {
  constexpr std::chrono::milliseconds kPatience{500};
  if (!terminal_.interactive) return;
  if (share >= 1) {
    start_.reset();
    Erase();
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  if (!start_) start_ = now;
  const int percent = static_cast<int>(100 * share);
  if (now - *start_ < kPatience || std::exchange(percent_, percent) == percent) return;
  terminal_.notes << fmt::format("\r[{:<50}] {:3}%", std::string(percent / 2, '#'), percent)
                  << std::flush;
}

void ProgressBar::Erase() {
  if (std::exchange(percent_, std::nullopt)) terminal_.notes << "\r\x1b[K" << std::flush;
}

}  // namespace healthpill::cli

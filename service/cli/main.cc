#include <malloc.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "service/cli/command_line.h"

int main(int argc, char** argv) {
  // By default glibc hands each message's buffers back to the kernel, and faulting them in again
  // costs more than reducing them. Few arenas bound what is kept instead.
  // NOLINTBEGIN(concurrency-mt-unsafe): no thread has started.
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_ARENA_MAX, 1);
  const bool out_is_screen = isatty(STDOUT_FILENO) != 0;
  const bool colour = out_is_screen && std::getenv("NO_COLOR") == nullptr;
  // NOLINTEND(concurrency-mt-unsafe)
  spdlog::set_default_logger(spdlog::stderr_color_mt("healthpill"));
  spdlog::set_pattern("%T %^%l%$: %v");
  return healthpill::cli::Run({argv + 1, argv + argc}, {std::cout, std::cerr, colour, out_is_screen,
                                                        isatty(STDERR_FILENO) != 0});
}

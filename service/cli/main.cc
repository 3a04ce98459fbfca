#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "service/cli/command_line.h"

int main(int argc, char** argv) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("healthpill"));
  spdlog::set_pattern("%T %^%l%$: %v");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no thread has started.
  const bool colour = isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
  return healthpill::cli::Run({argv + 1, argv + argc}, {std::cout, std::cerr, colour});
}

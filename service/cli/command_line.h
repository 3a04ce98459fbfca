// The flags of every command.
#pragma once

#include <string>
#include <vector>

#include "service/cli/terminal.h"

namespace healthpill::cli {

// Runs the command that the arguments, without the program's name, ask for. Returns its exit
// status.
int Run(std::vector<std::string> arguments, Terminal terminal);

}  // namespace healthpill::cli

// Numbers, pills and users' text, as they are shown on a terminal.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/pill.h"
#include "service/store/record.h"

namespace healthpill::cli {

// With control characters and broken UTF-8 escaped, so that the text cannot steer the terminal.
std::string Printable(std::string_view text);

// As one argument of a shell command.
std::string ShellWord(std::string_view text);

// Four significant digits; NaN, +Inf or -Inf.
std::string Number(double value);

// "1 step", "2 steps".
std::string Counted(int64_t count, std::string_view noun);

// "float32[16,4]", or as much of that as is known.
std::string TypeAndShape(const Record& record);

// "3 NaN, 1 -Inf", or nothing.
std::string NonFiniteCounts(const Summary& summary);

inline constexpr int kBarCells = 12;
inline constexpr std::string_view kBarLegend =
    "! NaN   < -Inf   - negative   0 zero   + positive   > +Inf";

// The share of each kind of value. Any kind that is present gets a cell.
std::string Bar(const Pill& pill, bool colour);

}  // namespace healthpill::cli

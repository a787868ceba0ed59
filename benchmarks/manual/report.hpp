// What the program prints and appends to its CSV file.
#pragma once

#include <string>

/// The bytes that a stage is charged with.
struct Traffic {
  /// Every row as often as it is looked up, and the output.
  double l2;
  /// Every distinct row once, and the output.
  double dram;
};

/// Prints a line, unless the flags ask for quiet.
void say(const std::string& line);

/// `elapsed_ms` is the time of all iterations together.
void report(const std::string& stage, double elapsed_ms, Traffic traffic);

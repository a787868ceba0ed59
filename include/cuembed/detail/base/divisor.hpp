// Fast integer division, by a multiplication and a shift, and steps that have no common divisor
// with a count.
#pragma once

#include <cstdint>
#include <numeric>

#include "cuembed/detail/base/lookups.hpp"

namespace cuembed::detail {

/// Division by a number that is known beforehand, for dividends and divisors below 2^31.
class Divisor {
 public:
  /// A divisor of 0 is taken for 1.
  CUEMBED_HD explicit Divisor(std::int64_t divisor = 1)
      : value_(static_cast<std::uint32_t>(larger<std::int64_t>(divisor, 1))),
        shift_(bit_width(value_ - 1)),
        multiplier_(static_cast<std::uint32_t>(
            ceil_div<std::uint64_t>(std::uint64_t{1} << (31 + shift_), value_))) {}

  CUEMBED_HD std::uint32_t value() const { return value_; }

  CUEMBED_HD std::uint32_t divide(std::uint32_t dividend) const {
    return static_cast<std::uint32_t>((std::uint64_t{dividend << 1} * multiplier_) >> 32) >> shift_;
  }

 private:
  std::uint32_t value_;
  int shift_;
  std::uint32_t multiplier_;
};

/// A step that visits each of `count` places once, modulo `count`, and spreads any run of visits
/// evenly over them.
inline std::int64_t golden_step(std::int64_t count) {
  auto step = static_cast<std::int64_t>(0.618 * static_cast<double>(count)) + 1;
  while (std::gcd(step, count) != 1) ++step;
  return step;
}

}  // namespace cuembed::detail

// Fast integer division, by a multiplication and a shift.
#pragma once

#include <cstdint>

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

}  // namespace cuembed::detail

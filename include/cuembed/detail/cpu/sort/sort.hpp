// A stable parallel radix sort of positions by 32-bit keys.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "cuembed/detail/cpu/runtime/context.hpp"
#include "cuembed/detail/cpu/simd/prefetch.hpp"

namespace cuembed::detail::cpu {

struct KeyedPositions {
  std::uint32_t* keys;
  std::uint32_t* positions;
};

/// The passes of a sort of `count` items, at least one. Each thread takes a contiguous range of the
/// items, and has a digit histogram of its own.
class RadixPasses {
 public:
  RadixPasses(CpuContext& context, std::int64_t count, std::uint32_t largest_key)
      : context_(context),
        count_(count),
        length_(ceil_div<std::int64_t>(count, context.threads_for(count / tuning::task_indices))),
        ranges_(ceil_div(count, length_)) {
    const int key_bits = std::max(bit_width(largest_key), 1);
    // A short range is not worth a histogram with many more bins than it has items.
    const int useful_bits =
        bit_width(length_) - (ranges_ > 1 ? tuning::shared_digit_slack_bits : 0);
    passes_ = ceil_div(key_bits, std::clamp(useful_bits, 4, tuning::max_digit_bits));
    digit_bits_ = ceil_div(key_bits, passes_);
    histograms_ = context.take<std::uint32_t>((ranges_ + 1) << digit_bits_);
  }

  int count() const { return passes_; }

  /// Orders the items by this pass's digit.
  template <class KeyOf, class PositionOf>
  void run(int pass, const KeyOf& shared_key_of, const PositionOf& position_of,
           KeyedPositions to) const {
    const Digit shared_digit{pass * digit_bits_, digits() - 1};
    // Both loops copy what their stores could otherwise alias.
    context_.run_ranges(count_, length_, [&](std::int64_t begin, std::int64_t end) {
      const KeyOf key_of = shared_key_of;
      const Digit digit = shared_digit;
      std::uint32_t* counts = histogram_of(begin / length_);
      std::fill_n(counts, digits(), 0U);
      for (std::int64_t i = begin; i < end; ++i) ++counts[digit.of(key_of(i))];
    });
    scan_histograms();
    context_.run_ranges(count_, length_, [&](std::int64_t begin, std::int64_t end) {
      const KeyOf key_of = shared_key_of;
      const Digit digit = shared_digit;
      std::uint32_t* next = histogram_of(begin / length_);
      for (std::int64_t i = begin; i < end; ++i) {
        const std::uint32_t key = key_of(i);
        const std::uint32_t position = position_of(i);
        const std::uint32_t destination = next[digit.of(key)]++;
        to.keys[destination] = key;
        to.positions[destination] = position;
        prefetch_line(to.keys + destination, tuning::cache_line);
        prefetch_line(to.positions + destination, tuning::cache_line);
      }
    });
  }

 private:
  struct Digit {
    int shift;
    std::uint32_t mask;

    std::uint32_t of(std::uint32_t key) const { return (key >> shift) & mask; }
  };

  std::uint32_t digits() const { return 1U << digit_bits_; }
  std::uint32_t* histogram_of(std::int64_t range) const { return histograms_ + range * digits(); }

  /// Turns each histogram's counts into the output index of its range's first item with each digit.
  /// It runs on one thread, in loops that vectorise.
  void scan_histograms() const {
    const std::int64_t count = digits();
    std::uint32_t* next = histogram_of(ranges_);
    std::fill_n(next, count, 0U);
    for (std::int64_t range = 0; range < ranges_; ++range) {
      std::transform(next, next + count, histogram_of(range), next, std::plus<>());
    }
    std::uint32_t before = 0;
    for (std::int64_t i = 0; i < count; ++i) before += std::exchange(next[i], before);
    for (std::int64_t range = 0; range < ranges_; ++range) {
      std::uint32_t* counts = histogram_of(range);
      for (std::int64_t i = 0; i < count; ++i) next[i] += std::exchange(counts[i], next[i]);
    }
  }

  CpuContext& context_;
  std::int64_t count_;
  std::int64_t length_;
  std::int64_t ranges_;
  int passes_ = 0;
  int digit_bits_ = 0;
  std::uint32_t* histograms_ = nullptr;
};

/// Writes the positions below `count` and their keys to `sorted`, in the order of the keys.
/// `key_of(position)` is at most `largest_key`. Returns scratch of `count` words that the caller
/// may reuse.
template <class KeyOf>
std::uint32_t* sort_positions(CpuContext& context, std::int64_t count, std::uint32_t largest_key,
                              const KeyOf& key_of, KeyedPositions sorted) {
  if (count == 0) return nullptr;
  auto* scratch = context.take<std::uint32_t>(2 * count);
  const KeyedPositions spare{scratch, scratch + count};
  const RadixPasses passes(context, count, largest_key);
  const auto after = [&](int pass) { return (passes.count() - pass) % 2 == 1 ? sorted : spare; };

  passes.run(0, key_of, [](std::int64_t i) { return static_cast<std::uint32_t>(i); }, after(0));
  for (int pass = 1; pass < passes.count(); ++pass) {
    const KeyedPositions from = after(pass - 1);
    passes.run(
        pass, [from](std::int64_t i) { return from.keys[i]; },
        [from](std::int64_t i) { return from.positions[i]; }, after(pass));
  }
  return scratch;
}

}  // namespace cuembed::detail::cpu

// The best k of the ranks that one thread meets for one query.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "cuembed/detail/tables/search/ranks.hpp"

namespace cuembed::detail::cpu {

/// Ranks above a running threshold gather in a buffer, which is cut back to k whenever it is full.
class BestRanks {
 public:
  static std::int64_t capacity(std::int64_t k) { return k + std::max<std::int64_t>(k / 2, 16); }

  /// Takes only ranks below `ceiling`.
  BestRanks(Rank* buffer, std::int64_t k, Rank ceiling)
      : ranks_(buffer), k_(k), ceiling_(ceiling) {}

  /// The key that a row must beat, if it is at `position` or later.
  ScoreKey bar(std::uint32_t position) const {
    const bool wins_ties = floor_ != no_rank && position < position_in(floor_);
    return key_in(floor_) - (wins_ties ? 1 : 0);
  }

  void offer(Rank rank) {
    if (rank <= floor_ || rank >= ceiling_) return;
    ranks_[count_++] = rank;
    if (count_ == capacity(k_)) trim();
  }

  void merge(const BestRanks& other) {
    for (std::int64_t i = 0; i < other.count_; ++i) offer(other.ranks_[i]);
  }

  /// Leaves the best k, falling.
  void sort() {
    if (count_ > k_) trim();
    std::sort(ranks_, ranks_ + count_, std::greater<>());
  }

  std::int64_t count() const { return count_; }
  Rank operator[](std::int64_t i) const { return i < count_ ? ranks_[i] : no_rank; }

 private:
  // It stays out of the scoring loops, which inline all else that they call.
  [[gnu::noinline]] void trim() {
    std::nth_element(ranks_, ranks_ + k_ - 1, ranks_ + count_, std::greater<>());
    floor_ = ranks_[k_ - 1];
    count_ = k_;
  }

  Rank* ranks_;
  std::int64_t k_;
  Rank ceiling_;
  Rank floor_ = no_rank;
  std::int64_t count_ = 0;
};

}  // namespace cuembed::detail::cpu

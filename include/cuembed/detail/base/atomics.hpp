// Relaxed atomics that compile for both the host and the device.
#pragma once

#include <cstdint>

#include "cuembed/detail/vec/config.hpp"

namespace cuembed::detail {

/// For a word of which a stale value is acceptable. On the GPU it is a plain load that L1 may
/// serve, so readers of a hot word do not queue at L2.
template <class Word>
CUEMBED_HD Word load_relaxed(const Word& word) {
#if defined(__CUDA_ARCH__)
  return word;
#else
  return __atomic_load_n(&word, __ATOMIC_RELAXED);
#endif
}

template <class Word, class Value>
CUEMBED_HD void store_relaxed(Word& word, Value value) {
#if defined(__CUDA_ARCH__)
  word = static_cast<Word>(value);
#else
  __atomic_store_n(&word, static_cast<Word>(value), __ATOMIC_RELAXED);
#endif
}

/// Returns what the word held.
CUEMBED_HD std::uint32_t atomic_min(std::uint32_t& word, std::uint32_t value) {
#if defined(__CUDA_ARCH__)
  return atomicMin(&word, value);
#else
  std::uint32_t held = load_relaxed(word);
  while (value < held && !__atomic_compare_exchange_n(&word, &held, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return held;
#endif
}

/// Writes `value` if the word is 0, and returns what it held.
CUEMBED_HD std::uint32_t atomic_claim(std::uint32_t& word, std::uint32_t value) {
#if defined(__CUDA_ARCH__)
  return atomicCAS(&word, 0U, value);
#else
  std::uint32_t held = 0;
  __atomic_compare_exchange_n(&word, &held, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return held;
#endif
}

/// Returns what the word held.
CUEMBED_HD std::uint32_t atomic_add(std::uint32_t& word, std::uint32_t amount) {
#if defined(__CUDA_ARCH__)
  return atomicAdd(&word, amount);
#else
  return __atomic_fetch_add(&word, amount, __ATOMIC_RELAXED);
#endif
}

CUEMBED_HD std::uint32_t atomic_increment(std::uint32_t& word) { return atomic_add(word, 1); }

/// A warp-aggregated atomic add: the lanes that add to one total make a single atomic.
CUEMBED_HD void add_to_total(std::uint64_t& total, std::uint32_t amount) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<std::uintptr_t>(&total));
  amount = __reduce_add_sync(peers, amount);
  if (threadIdx.x % warpSize != __ffs(peers) - 1) return;
#endif
#if defined(__CUDA_ARCH__)
  atomicAdd(reinterpret_cast<unsigned long long*>(&total), amount);
#else
  __atomic_fetch_add(&total, amount, __ATOMIC_RELAXED);
#endif
}

}  // namespace cuembed::detail

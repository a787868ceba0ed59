// Tells a forked child from its parent.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#if !defined(_WIN32)
#include <unistd.h>
#endif

namespace cuembed::detail::cpu {

inline std::int64_t process_id() {
#if defined(_WIN32)
  return 0;
#else
  return getpid();
#endif
}

/// This process's one T. It is never destroyed, so calls work during exit. A forked child has none
/// of its parent's threads and may have inherited a held lock, so it makes a new T of its own.
template <class T>
T& process_singleton() {
  struct Owned {
    std::int64_t process = process_id();
    T value;
  };
  static std::atomic<Owned*> current{nullptr};
  Owned* known = current.load();
  if (known != nullptr && known->process == process_id()) return known->value;
  auto fresh = std::make_unique<Owned>();
  return (current.compare_exchange_strong(known, fresh.get()) ? fresh.release() : known)->value;
}

}  // namespace cuembed::detail::cpu

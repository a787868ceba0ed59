// Runs the operations on either back end, from and to plain values on the host. Every call gets
// poisoned outputs and exactly the scratch that the library asks for, all between guard bytes.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "cuembed/cuembed.hpp"
#include "support/memory.hpp"

namespace cuembed::test {

/// A transpose with its storage and, if forward made it, the output.
struct OwnedTransposed {
  Memory storage;
  Transposed t = {};
  Dense output = {};

  TransposeSummary summary() const;
};

struct Sparse {
  Integers rows;
  Dense values;
  std::int64_t count;
  bool faulty;
};

struct Coo {
  Integers rows;
  Integers bag_ids;
  Numbers weights;
};

class Backend {
 public:
  explicit Backend(Where place, int cpu_threads = 0);

  Dense forward(const Dense& table, const Batch& batch, Mode mode, Format out = {},
                Sums sums = Sums::wide) const;
  OwnedTransposed forward_and_transpose(const Dense& table, const Batch& batch, Mode mode,
                                        Format out = {}) const;
  OwnedTransposed transpose(const Batch& batch, std::int64_t num_rows, Mode mode) const;
  Coo to_coo(const OwnedTransposed& owned) const;
  Dense backward(const Dense& grad_output, const OwnedTransposed& owned, Format out = {}) const;
  Dense backward_accumulate(const Dense& grad_output, const OwnedTransposed& owned,
                            const Dense& start) const;
  Sparse backward_compressed(const Dense& grad_output, const OwnedTransposed& owned,
                             std::int64_t capacity, Format out = {}, bool int64 = true) const;
  Dense weights_grad(const Dense& grad_output, const Dense& table, const Batch& batch, Mode mode,
                     DType out = DType::float32) const;

  /// Calls `call(device)` with this much scratch, and waits for it.
  template <class F>
  void run(std::size_t scratch_bytes, const F& call) const {
    if (where == Where::cpu) return call(cpu_);
    if constexpr (CUEMBED_WITH_CUDA != 0) {
      const Memory scratch = Memory::workspace(where, scratch_bytes);
      call(cuda(scratch.buffer()));
      wait();
      scratch.check_guards();
    }
  }

  /// Throws the fault that the GPU has recorded, if any. The CPU has already thrown it.
  void throw_if_pending() const;

  /// Whether `call` ends, now or by the GPU's record, in an `Error` that mentions `text`.
  template <class Error, class F>
  testing::AssertionResult throws(const std::string& text, const F& call) const {
    try {
      call();
      throw_if_pending();
    } catch (const Error& error) {
      const bool mentions = std::string(error.what()).find(text) != std::string::npos;
      return testing::AssertionResult(mentions) << "the message is: " << error.what();
    }
    return testing::AssertionFailure() << "nothing was thrown";
  }

  Cuda cuda(Buffer scratch) const;
  void wait() const;

  Where where;

 private:
  struct Gpu;

  Cpu cpu_;
  std::shared_ptr<Gpu> gpu_;
};

/// The fixture of tests that run on both back ends. A fault that a test leaves behind fails it.
class BackendTest : public testing::TestWithParam<Where> {
 protected:
  void SetUp() override;
  void TearDown() override { backend.throw_if_pending(); }

  Backend backend{Where::cpu};
};

std::ostream& operator<<(std::ostream& out, Where where);

#define CUEMBED_TEST_SUITE(name, ...) \
  using name = BackendTest;           \
  INSTANTIATE_TEST_SUITE_P(, name, testing::Values(__VA_ARGS__), testing::PrintToStringParamName())

}  // namespace cuembed::test

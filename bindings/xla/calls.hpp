// The custom calls, for either device. python/cuembed/jax/_calls.py is their other half. Each takes
// its operands and results in order; the first result, the scratch, is already taken.
// `scratch_bytes` gets the type of the call's first operand.
#pragma once

#include "cuembed/backward.hpp"
#include "cuembed/detail/optim/registry.hpp"
#include "cuembed/forward.hpp"
#include "cuembed/optimizers.hpp"
#include "cuembed/weights_grad.hpp"
#include "ops/operations.hpp"
#include "xla/deferred.hpp"
#include "xla/frame.hpp"
#include "xla/storage.hpp"

namespace cuembed::python::xla {

inline Bags read_bags(Frame& frame, const Problem& problem) {
  const InIntegers indices = frame.operand().integers();
  const InIntegers offsets = problem.has_offsets ? frame.operand().integers() : nullptr;
  const OutFloats weights = problem.weights_type ? frame.operand().floats() : nullptr;
  return problem.bags(indices, offsets, {weights.data, weights.dtype});
}

/// Whether the call belongs to a training program, which a bad entry must not fail.
inline bool defers(const Frame& frame) { return frame.integer("defers") != 0; }

/// The output gradient, without its data.
inline InMatrix gradient_outline(const Problem& problem, DType dtype) {
  return {nullptr, dtype, problem.batch, problem.table.width, problem.table.width};
}

template <bool transposes>
struct Forward {
  static constexpr const char* name = transposes ? "forward_and_transpose" : "forward";
  static constexpr bool is_lookup = true;

  static std::size_t scratch_bytes(const Problem& problem, DType /*table_type*/) {
    const Bags bags = problem.outline();
    return transposes ? forward_and_transpose_scratch_bytes(problem.table, bags, problem.mode)
                      : forward_scratch_bytes(problem.table, bags, problem.mode);
  }

  template <class Device>
  static void run(const Device& device, Frame& frame, const Problem& problem) {
    const InMatrix table = frame.operand().matrix();
    const Bags bags = read_bags(frame, problem);
    const OutMatrix out = frame.result().matrix();
    const Buffer storage = transposes ? frame.result().bytes() : Buffer{};
    const auto look_up = [&](const Bags& own, bool are_sanitized) {
      if (!transposes) return forward(device, table, own, problem.mode, out);
      store_transpose<Device>(storage, [&] {
        const Transposed t = forward_and_transpose(device, table, own, problem.mode, out, storage);
        if (!are_sanitized) return;
        detail::TransposedAccess::view(detail::Operation::forward, t, false).summary->faulty = 1;
      });
    };
    run_or_defer<Device>(defers(frame), bags, table.rows, look_up);
  }
};

struct Backward {
  static constexpr const char* name = "backward";
  static constexpr bool is_lookup = false;

  static std::size_t scratch_bytes(const Problem& problem, DType gradient_type) {
    return backward_scratch_bytes(gradient_outline(problem, gradient_type), problem.nnz);
  }

  template <class Device>
  static void run(const Device& device, Frame& frame, const Problem& problem) {
    const InMatrix gradient = frame.operand().matrix();
    const StoredTranspose<Device> t(detail::Operation::backward, problem, frame.operand().bytes());
    const OutMatrix out = frame.result().matrix();
    with_typed(gradient, [&](auto typed) { backward(device, typed, t.get(), out); });
  }
};

struct WeightsGrad {
  static constexpr const char* name = "weights_grad";
  static constexpr bool is_lookup = false;

  static std::size_t scratch_bytes(const Problem& problem, DType /*gradient_type*/) {
    return weights_grad_scratch_bytes(problem.outline(), problem.mode);
  }

  template <class Device>
  static void run(const Device& device, Frame& frame, const Problem& problem) {
    const InMatrix gradient = frame.operand().matrix();
    const InMatrix table = frame.operand().matrix();
    const Bags bags = read_bags(frame, problem);
    const OutFloats out = frame.result().floats();
    run_or_defer<Device>(defers(frame), bags, table.rows, [&](const Bags& own, bool) {
      with_typed(table, [&](auto typed) {
        weights_grad(device, gradient, typed, own, problem.mode, out);
      });
    });
  }
};

struct Update {
  using Rule = detail::BuiltInRule;
  static constexpr const char* name = "step";
  static constexpr bool is_lookup = false;

  static std::size_t scratch_bytes(const Problem& problem, DType gradient_type) {
    return step_scratch_bytes(problem.table, gradient_outline(problem, gradient_type), problem.nnz);
  }

  template <class Device>
  static void run(const Device& device, Frame& frame, const Problem& problem) {
    const InMatrix gradient = frame.operand().matrix();
    const StoredTranspose<Device> t(detail::Operation::step, problem, frame.operand().bytes());
    // JAX may have no 64-bit types, so the rate, the seed and the count come as pairs of uint32.
    const auto* lr = static_cast<const double*>(frame.operand().data());
    const auto* seed = static_cast<const std::int64_t*>(frame.operand().data());
    const OutMatrix table = frame.updated().matrix();
    auto* count = static_cast<std::int64_t*>(frame.updated().data());
    Optimizer<Rule> optimizer{Rule::named(frame.text("rule"), frame.numbers("hyperparameters")),
                              nullptr, lr, count,
                              frame.integer("is_stochastic") != 0 ? seed : nullptr};
    if (const std::int64_t floats = state_floats(optimizer.rule, table); floats > 0) {
      const Operand state = frame.updated();
      detail::require(state.size() == floats, detail::Operation::step, "the state has ",
                      state.size(), " numbers, expected ", floats);
      optimizer.state = static_cast<float*>(state.data());
    }
    with_typed(gradient, [&](auto typed) { step(device, optimizer, table, typed, t.get()); });
  }
};

}  // namespace cuembed::python::xla

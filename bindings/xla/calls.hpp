// The custom calls, for either device. python/cuembed/jax/_calls.py is their other half. Each takes
// its operands and results in order; the first result, the scratch, is already taken.
// `scratch_bytes` gets the type of the call's first operand.
#pragma once

#include <vector>

#include "cuembed/detail/optim/registry.hpp"
#include "cuembed/optimizers.hpp"
#include "cuembed/weights_grad.hpp"
#include "ops/operations.hpp"
#include "xla/deferred.hpp"
#include "xla/frame.hpp"
#include "xla/storage.hpp"

namespace cuembed::python::xla {

/// One call, on the device that it runs on.
template <class Device>
struct Request {
  Device device;
  Frame& frame;
  const Problem& problem;
  /// Room for the description of a table set.
  Buffer description;

  /// On a GPU a set's description travels in kernel arguments, which takes no wait.
  detail::Tables described(detail::Tables tables) const {
    if (tables.is_set()) detail::run_upload_set(device, tables, description);
    return tables;
  }

  /// Takes a buffer for each table, by `Frame::operand` or `Frame::updated`.
  detail::Tables take_tables(Operand (Frame::*take)()) const {
    std::vector<detail::Table> all;
    all.reserve(problem.table_count());
    for (std::size_t i = 0; i < problem.table_count(); ++i) {
      all.push_back(problem.table(i, (frame.*take)()));
    }
    return described(problem.tables(all));
  }

  Bags take_bags() const {
    const InIntegers indices = frame.operand().integers();
    const InIntegers offsets = problem.has_offsets() ? frame.operand().integers() : nullptr;
    const OutFloats weights = problem.has_weights() ? frame.operand().floats() : nullptr;
    return problem.bags(indices, offsets, {weights.data, weights.dtype});
  }
};

/// Whether the call belongs to a training program, which a bad entry must not fail.
inline bool defers(const Frame& frame) { return frame.integer("defers") != 0; }

template <bool transposes>
struct Forward {
  static constexpr const char* name = transposes ? "forward_and_transpose" : "forward";
  static constexpr bool is_lookup = true;

  static std::size_t scratch_bytes(const Problem& problem, const detail::Tables& tables,
                                   DType /*table_type*/) {
    return detail::cuda::forward_scratch(tables, problem.outline(), transposes);
  }

  template <class Device>
  static void run(const Request<Device>& call) {
    const detail::Tables given = call.take_tables(&Frame::operand);
    const Bags batch = call.take_bags();
    const OutMatrix out = call.frame.result().matrix();
    const Buffer storage = transposes ? call.frame.result().bytes() : Buffer{};
    const auto look_up = [&](const detail::Tables& tables, const Bags& bags, bool are_sanitized) {
      if (!transposes) return forward(call.device, tables, bags, out);
      store_transpose<Device>(storage, [&] {
        const Transposed t = forward_and_transpose(call.device, tables, bags, out, storage);
        if (!are_sanitized) return;
        detail::TransposedAccess::view(detail::Operation::forward, t, false).summary->faulty = 1;
      });
    };
    run_or_defer<Device>(defers(call.frame), given, batch, look_up);
  }
};

struct Backward {
  static constexpr const char* name = "backward";
  static constexpr bool is_lookup = false;

  static std::size_t scratch_bytes(const Problem& problem, const detail::Tables& tables,
                                   DType gradient_type) {
    return backward_scratch_bytes(tables, problem.gradient_outline(tables, gradient_type),
                                  problem.nnz());
  }

  template <class Device>
  static void run(const Request<Device>& call) {
    const detail::Tables tables = call.described(call.problem.shapes());
    const InMatrix gradient = call.frame.operand().matrix();
    const StoredTranspose<Device> t(detail::Operation::backward, call.problem, tables,
                                    call.frame.operand().bytes());
    std::vector<OutMatrix> grads(call.problem.table_count());
    for (OutMatrix& grad : grads) grad = call.frame.result().matrix();
    with_typed(gradient, [&](auto typed) { backward(call.device, tables, typed, t.get(), grads); });
  }
};

struct WeightsGrad {
  static constexpr const char* name = "weights_grad";
  static constexpr bool is_lookup = false;

  static std::size_t scratch_bytes(const Problem& problem, const detail::Tables& tables,
                                   DType /*gradient_type*/) {
    return detail::cuda::weights_grad_scratch(tables, problem.outline());
  }

  template <class Device>
  static void run(const Request<Device>& call) {
    const InMatrix gradient = call.frame.operand().matrix();
    const detail::Tables given = call.take_tables(&Frame::operand);
    const Bags batch = call.take_bags();
    const OutFloats out = call.frame.result().floats();
    const auto multiply = [&](const detail::Tables& tables, const Bags& bags, bool) {
      detail::run_weights_grad<detail::AnyTraits>(call.device, gradient, tables, bags, out);
    };
    run_or_defer<Device>(defers(call.frame), given, batch, multiply);
  }
};

struct Update {
  using Rule = detail::BuiltInRule;
  static constexpr const char* name = "step";
  static constexpr bool is_lookup = false;

  static std::size_t scratch_bytes(const Problem& problem, const detail::Tables& tables,
                                   DType gradient_type) {
    return step_scratch_bytes(tables, problem.gradient_outline(tables, gradient_type),
                              problem.nnz());
  }

  template <class Device>
  static void run(const Request<Device>& call) {
    Frame& frame = call.frame;
    const InMatrix gradient = frame.operand().matrix();
    const Buffer storage = frame.operand().bytes();
    // JAX may have no 64-bit types, so the rate, the seed and the count come as pairs of uint32.
    const auto* lr = static_cast<const double*>(frame.operand().data());
    const auto* seed = static_cast<const std::int64_t*>(frame.operand().data());
    const detail::Tables tables = call.take_tables(&Frame::updated);
    const StoredTranspose<Device> t(detail::Operation::step, call.problem, tables, storage);
    auto* count = static_cast<std::int64_t*>(frame.updated().data());
    Optimizer<Rule> optimizer{Rule::named(frame.text("rule"), frame.numbers("hyperparameters")),
                              nullptr, lr, count,
                              frame.integer("is_stochastic") != 0 ? seed : nullptr};
    if (const std::int64_t floats = state_floats(optimizer.rule, tables); floats > 0) {
      const Operand state = frame.updated();
      detail::require(state.size() == floats, detail::Operation::step, "the state has ",
                      state.size(), " numbers, expected ", floats);
      optimizer.state = static_cast<float*>(state.data());
    }
    with_typed(gradient, [&](auto typed) { step(call.device, optimizer, tables, typed, t.get()); });
  }
};

}  // namespace cuembed::python::xla

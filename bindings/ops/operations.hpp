// What the operations' files share. python/cuembed/_core.pyi lists their functions.
#pragma once

#include <nanobind/nanobind.h>

#include <type_traits>

#include "cuembed/detail/base/views.hpp"

namespace cuembed::python {

void bind_forward(nanobind::module_& module);
void bind_transpose(nanobind::module_& module);
void bind_backward(nanobind::module_& module);
void bind_weights_grad(nanobind::module_& module);
void bind_queued(nanobind::module_& module);
void bind_cache(nanobind::module_& module);
void bind_dynamic(nanobind::module_& module);
void bind_tables(nanobind::module_& module);
void bind_optimizer(nanobind::module_& module);
void bind_group_index(nanobind::module_& module);
void bind_jagged(nanobind::module_& module);
void bind_gemv(nanobind::module_& module);
void bind_top_k(nanobind::module_& module);
void bind_quantized(nanobind::module_& module);
void bind_init(nanobind::module_& module);
void bind_runtime(nanobind::module_& module);
void bind_sweeps(nanobind::module_& module);
void bind_hidden_grad(nanobind::module_& module);
void bind_tuning(nanobind::module_& module);
void bind_xla(nanobind::module_& module);

/// Adds a function of positional arguments. Its handles take None too, so that the message for a
/// missing array is ours.
template <class Result, class... Parameters>
void define(nanobind::module_& module, const char* name, Result (*function)(Parameters...)) {
  const auto parameter = [](auto is_handle) {
    if constexpr (is_handle) {
      return nanobind::arg().none();
    } else {
      return nanobind::arg();
    }
  };
  module.def(name, function, parameter(std::is_same<Parameters, nanobind::handle>())...);
}

inline std::size_t no_scratch() { return 0; }

/// Calls `f` with the matrix as a `Matrix<const T>` of its element type.
template <class F>
void with_typed(InMatrix matrix, const F& f) {
  detail::with_dtype(matrix.dtype,
                     [&](auto type) { f(matrix.as<typename decltype(type)::type>()); });
}

}  // namespace cuembed::python

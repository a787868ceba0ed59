#include <nanobind/nanobind.h>

#include "ops/operations.hpp"

NB_MODULE(_core, module) {
  using namespace cuembed::python;
  module.doc() = "The private bindings behind the cuembed package.";
  // A transpose in a global variable may outlive the interpreter's last collection.
  nanobind::set_leak_warnings(false);
  bind_transpose(module);
  bind_cache(module);
  bind_dynamic(module);
  bind_tables(module);
  bind_forward(module);
  bind_backward(module);
  bind_weights_grad(module);
  bind_queued(module);
  bind_optimizer(module);
  bind_group_index(module);
  bind_jagged(module);
  bind_gemv(module);
  bind_top_k(module);
  bind_quantized(module);
  bind_init(module);
  bind_runtime(module);
  bind_sweeps(module);
  bind_hidden_grad(module);
  bind_tuning(module);
  bind_xla(module);
}

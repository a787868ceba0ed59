#include "cuembed/init.hpp"

#include <tuple>

#include <nanobind/stl/tuple.h>

#include "ops/operations.hpp"
#include "runtime/arguments.hpp"
#include "runtime/write_lock.hpp"
#include "tables/coherence.hpp"

namespace cuembed::python {
namespace {

/// The fields of `init::Distribution`.
using Described = std::tuple<std::uint8_t, double, double>;

void call_fill(nb::handle frameworks, nb::handle table_object, const Described& described,
               std::uint64_t seed, const nb::bytes& name, std::uint64_t first_row,
               std::uint64_t row_step, nb::handle stream) {
  const Argument given{table_object, "table"};
  Call call("fill", frameworks, {given}, stream);
  const Array table = read_table(call, table_object);
  check_writable(call, "table", table, "fill a NumPy array, and convert that");
  sync_caches(call, table.matrix(), Access::write);
  const auto [kind, shift, scale] = described;
  const init::Distribution distribution{static_cast<init::Distribution::Kind>(kind), shift, scale};
  const init::Rows rows{seed, {name.c_str(), name.size()}, first_row, row_step};
  call.run(no_scratch, [&](const auto& device) {
    const WriteLock turn(AddressRange().include(table.matrix()));
    init::fill(device, table.matrix(), distribution, rows);
  });
  call.framework_of(given).adapter.attr("mark_written")(table_object);
}

}  // namespace

void bind_init(nb::module_& module) { define(module, "fill", call_fill); }

}  // namespace cuembed::python

// The tables that a lookup reads: a lone table of any kind, or a table set.
#pragma once

#include "tables/tables.hpp"

namespace cuembed::python {

/// Holds the tables and their caches for one call. Destroy it before that call.
class CallTables {
 public:
  /// Starts a call on the device of `tables`. See `BoundTables::start_call` for `input`.
  static Call start_call(const char* operation, nb::handle frameworks, nb::handle tables,
                         Argument input, nb::handle stream) {
    if (const auto* set = bound_as<BoundTables>(tables)) {
      return set->start_call(operation, frameworks, input, stream);
    }
    if (const auto* cache = bound_as<BoundCache>(tables)) {
      return {operation, frameworks, {input, cache->primary()}, stream};
    }
    if (has_raw_ids(tables)) {
      return {operation, frameworks, {input, primary_array({tables, "the table"})}, stream};
    }
    return {operation, frameworks, {primary_array({tables, "table"})}, stream};
  }

  /// `mode` is read only for a lone table, since a set's features have their own.
  CallTables(Call& call, nb::handle tables, nb::handle mode) : set_(bound_as<BoundTables>(tables)) {
    if (set_ != nullptr) {
      set_->use_in(call);
      leases_ = set_->lease_rows(call);
      return;
    }
    ImportedTable table = import_table(call, {tables, "table"});
    if (table.cache != nullptr) leases_.emplace_back(*table.cache, call);
    rows_ = std::move(table.array);
    lone_.emplace(table.description, read_mode(call, mode));
  }

  const detail::Tables& description() const { return lone_ ? *lone_ : set_->description(); }
  detail::Tables& changeable() { return lone_ ? *lone_ : set_->changeable(); }

  /// For after a dynamic table has grown in the middle of the call.
  void follow_growth(Call& call) { lone_ ? lone_->follow_growth() : set_->follow_growth(call); }

 private:
  const BoundTables* set_;
  Array rows_;
  std::optional<detail::Tables> lone_;
  std::vector<BoundCache::Lease> leases_;
};

}  // namespace cuembed::python

// The tables of a `TableSet`, or the one table of an optimizer: imported once, for many calls.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ops/batch.hpp"
#include "runtime/resident.hpp"
#include "runtime/write_lock.hpp"
#include "tables/cache.hpp"
#include "tables/quantized.hpp"

namespace cuembed::python {

class Tables {
 public:
  struct Table {
    /// How errors name it.
    std::string label;
    nb::object object;
    Array array;
    /// As it was when it was imported. Of a quantized table, only where its bytes lie.
    OutMatrix matrix;
    /// With one, `object` holds it and `array` is empty.
    BoundCache* cache = nullptr;
  };

  /// A lone table.
  Tables(Call& call, nb::handle table);
  /// `labelled` holds (label, table) pairs, and `features` (table number, mode) pairs. Quantized
  /// tables come as a `Packed` takes them.
  Tables(Call& call, const nb::list& labelled, const nb::list& features, bool are_quantized);

  // Not copyable, which nanobind cannot tell from a vector.
  Tables(Tables&&) = default;

  const std::vector<Table>& all() const { return tables_; }
  AddressRange addresses() const { return addresses_; }
  DType dtype() const { return tables_[0].matrix.dtype; }
  const detail::Tables& description() const { return *description_; }
  /// Null for a lone table.
  const detail::Tables* layout() const { return description_->is_set() ? &*description_ : nullptr; }
  bool quantized() const { return description_->has_quantized; }
  std::int64_t output_width() const { return description_->output_columns; }

  /// What leads a call on these tables.
  Argument leader() const { return leader_of(tables_[0].object, tables_[0].label.c_str()); }
  /// A cache is of no framework, so with one, an array that the call is `given` leads before that.
  Argument guide(Argument given) const { return caches_.empty() ? leader() : given; }
  static Argument leader_of(nb::handle table, const char* label);

  /// Checks that they are still what was imported, and makes them part of `call`.
  void lend_to(Call& call) const;
  /// For the caches that stand before these tables' memory, but are not theirs.
  void settle_other_caches(const Call& call, Access access) const;
  /// For a call that reads or writes the tables themselves.
  [[nodiscard]] std::vector<BoundCache::Lease> lease_caches(Call& call) const;
  Batch read_batch(Call& call, const nb::tuple& bags) const;

  void check_trainable(const Call& call) const;
  void check_updatable(const Call& call) const;
  void mark_written() const;

 private:
  /// The tables of one framework, which is asked about all of them at once.
  struct Group {
    Framework framework;
    nb::list objects;
    std::vector<std::size_t> members;
  };

  /// Takes an array, or a `BoundCache`.
  void add(Call& call, const std::string& label, nb::handle object);
  void add(Call& call, const std::string& label, nb::handle object, Array array);
  void add(const Call& call, Table table);
  void place(Call& call, const std::vector<Feature>& features,
             const std::vector<QuantizedMatrix>& packed);
  static void check_unmoved(Call& call, const Table& table, const Framework& framework);

  std::vector<Table> tables_;
  std::vector<Group> groups_;
  AddressRange addresses_;
  /// In an order that all sets share, so that no two wait for each other.
  std::set<BoundCache*> caches_;
  std::optional<detail::Tables> description_;
  Resident storage_;
};

}  // namespace cuembed::python

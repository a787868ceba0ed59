// The tables of a `TableSet`, or the one table of an optimizer: imported once, for many calls.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "runtime/persistent_arrays.hpp"
#include "runtime/write_lock.hpp"
#include "tables/table.hpp"

namespace cuembed::python {

class BoundTables {
 public:
  struct Table {
    /// How errors name it.
    std::string label;
    /// The table as it was given: an array, a quantized table's tuple, or a bound object.
    nb::object given;
    /// The caller's array or, for a cached or a dynamic table, its bound object.
    nb::object object;
    /// Empty for a cached or a dynamic table.
    Array array;
    /// The caller's array as it was when it was imported. For a quantized table, that is bytes.
    OutMatrix matrix;
    BoundCache* cache = nullptr;
    /// Its index in the description, which may also have blank tables.
    int number = 0;

    bool is_dynamic() const { return !array && cache == nullptr; }
  };

  /// A lone table.
  BoundTables(Call& call, nb::handle table);
  /// `labelled` holds (label, table) pairs, and `features` (table index, mode) pairs.
  BoundTables(Call& call, const nb::list& labelled, const nb::list& features,
              const PaddingIndices& padding);
  /// Another description of the tables of `source`. Its table i is their table `members[i]`, or
  /// blank if that is -1.
  BoundTables(Call& call, const BoundTables& source, const std::vector<int>& members,
              detail::Tables description);

  // Not copyable, which nanobind cannot tell from a vector.
  BoundTables(BoundTables&&) = default;

  const std::vector<Table>& all() const { return tables_; }
  const detail::Tables& description() const { return *description_; }
  /// Only a call that has leased the dynamic tables may change it.
  detail::Tables& changeable() const { return *description_; }
  AddressRange addresses() const { return addresses_; }

  /// The array that gives a call on these tables its device and framework.
  Argument primary() const { return primary_array({tables_[0].object, tables_[0].label.c_str()}); }
  /// A cached or a dynamic table belongs to no framework, so with one, results follow the call's
  /// `input`.
  Call start_call(const char* operation, nb::handle frameworks, Argument input,
                  nb::handle stream) const {
    return {operation, frameworks, {follows_input_ ? input : primary(), primary()}, stream};
  }

  /// For a caller that gave aliases which nothing else holds, so that they can neither move nor
  /// come to require grad, and whose outputs are always new. Calls then check nothing of each
  /// table.
  /// After an update, the caller tells the framework that the tables were written.
  void trust() { is_trusted_ = description_->are_known_apart = true; }

  /// Checks that the tables are still what was imported, and orders `call` with their frameworks.
  void use_in(Call& call) const;
  /// Leases the dynamic tables, and takes their present addresses. `use_in` does that too.
  void follow_growth(Call& call) const;
  /// Calls `sync_caches` for the caches over these tables' memory that are not their own.
  void sync_other_caches(const Call& call, Access access) const;
  /// For a call that reads or writes the rows. It leases the caches, and refuses abandoned rows.
  [[nodiscard]] std::vector<BoundCache::Lease> lease_rows(Call& call) const;

  bool has_cache(BoundCache* cache) const { return caches_.count(cache) != 0; }

  void check_updatable(const Call& call) const;
  void mark_written() const;

 private:
  /// The tables of one framework, which is asked about all of them at once.
  struct Group {
    Framework framework;
    nb::list objects;
    std::vector<std::size_t> members;
  };

  detail::Table add(Call& call, const std::string& label, nb::handle given);
  void add_to_group(const Framework& framework, nb::handle object);
  void upload(Call& call);
  static void check_unmoved(Call& call, const Table& table, const Framework& framework);

  std::vector<Table> tables_;
  std::vector<Group> groups_;
  AddressRange addresses_;
  /// In an order that all sets share, so that no two wait for each other.
  std::set<BoundCache*> caches_;
  std::unique_ptr<detail::Tables> description_;
  PersistentArrays storage_;
  Buffer uploaded_;
  bool follows_input_ = false;
  bool is_trusted_ = false;
};

}  // namespace cuembed::python

// A group index add is the backward of a plain lookup in a set of tables: the targets, laid end to
// end, with all the members' indices as one batch. Only the gradient's rows lie in many matrices.
#pragma once

#include <vector>

#include "cuembed/detail/engine/groups.hpp"
#include "cuembed/detail/engine/parts.hpp"
#include "cuembed/detail/engine/sinks.hpp"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail {

struct AddMember {
  OutMatrix target;
  InIntegers indices;
  InMatrix values;
  /// Where its rows start among all the targets', and its indices in the batch.
  std::int64_t first_row;
  std::int64_t first_position;
};

/// The source of one member's rows, by their positions in the batch.
template <class T>
struct MemberRows : MatrixRows<T> {
  std::int64_t first_position;

  CUEMBED_HD const T* locate(std::int64_t position, std::int32_t /*entry*/) const {
    return this->matrix.row(position - first_position);
  }
};

/// What the host knows of a group.
struct AddLayout {
  std::vector<AddMember> members;
  /// All the members' indices as one batch. Its keys are filled in on the device.
  Lookups batch;
  PartsShape shape{};

  template <class T>
  explicit AddLayout(const std::vector<IndexAdd<T>>& group) {
    shape.count = static_cast<int>(group.size());
    shape.element_bytes = sizeof(T);
    std::int64_t rows = 0;
    for (const IndexAdd<T>& member : group) {
      members.push_back({member.target, member.indices, member.values, rows, shape.items});
      rows += member.target.rows;
      shape.items += member.values.rows;
      shape.total_width += member.target.width;
      shape.max_width = std::max(shape.max_width, member.target.width);
      shape.access_limit =
          std::min({shape.access_limit, access_width(member.target), access_width(member.values)});
    }
    check_index_count(Operation::group_index_add, shape.items);
    batch = lookup_of_rows(nullptr, shape.items, rows);
  }
};

/// Writes each position's row among all the targets, or `absent_row` for a bad index. A call takes
/// several positions, `calls` apart, so that the reads of their indices are in flight together.
template <class Report>
struct WriteMemberKeys {
  static constexpr int positions_each = 4;

  const AddMember* members;
  int count;
  std::int64_t nnz;
  Report report;
  OutIntegers keys;
  std::int64_t calls = ceil_div<std::int64_t>(nnz, positions_each);

  CUEMBED_HD void operator()(std::int32_t call) const {
    // Turns past the end repeat the first.
    const auto position_of = [&](int turn) {
      return call + turn * calls < nnz ? call + turn * calls : call;
    };
    int owners[positions_each];
    std::int64_t indices[positions_each];
    CUEMBED_UNROLL
    for (int turn = 0; turn < positions_each; ++turn) {
      const std::int64_t position = position_of(turn);
      owners[turn] =
          last_where(count, [&](int m) { return members[m].first_position <= position; });
      indices[turn] =
          members[owners[turn]].indices[position - members[owners[turn]].first_position];
    }
    CUEMBED_UNROLL
    for (int turn = 0; turn < positions_each; ++turn) {
      keys.set(position_of(turn), key(owners[turn], indices[turn], position_of(turn)));
    }
  }

  CUEMBED_HD std::int64_t key(int m, std::int64_t index, std::int64_t position) const {
    const AddMember& member = members[m];
    const Lookups own = lookup_of_rows(member.indices, member.values.rows, member.target.rows, m);
    const std::int64_t row = checked_row(
        own, index, static_cast<std::int32_t>(position - member.first_position), report);
    return row < 0 ? absent_row : member.first_row + row;
  }
};

template <class T>
struct MemberParts {
  const AddMember* members;
  TransposedView transposed;
  bool onto_zeros;

  CUEMBED_HD Part<RunSegments, MemberRows<T>, StoreSum> operator()(int m) const {
    const AddMember member = members[m];
    // A bad index has dropped out of the sort, and then no member has anything added.
    if (transposed.summary->entries != transposed.nnz)
      return {{transposed, false, {}, {0, 0, 0, 0, 0}}, {}, {}};
    const TableStart from = start_at(member.first_position);
    const TableStart to = start_at(member.first_position + member.values.rows);
    const TableRuns own{static_cast<std::uint32_t>(member.first_row), from.entries_before,
                        from.rows_before, to.entries_before - from.entries_before,
                        to.rows_before - from.rows_before};
    // A store to part of a 32-byte sector is slower than reading it first.
    const bool only_stores = onto_zeros && row_bytes(member.target) % 32 == 0;
    return {{transposed, false, {}, own},
            {{member.values.as<T>()}, member.first_position},
            {member.target, !only_stores}};
  }

  CUEMBED_HD void done(int /*member*/) const {}

 private:
  /// Each member has its own target, so the sort leaves its entries in the range of the batch where
  /// they were.
  CUEMBED_HD TableStart start_at(std::int64_t position) const {
    const auto entry = static_cast<std::int32_t>(position);
    if (entry == transposed.nnz) return {entry, transposed.summary->distinct_rows};
    return {entry, static_cast<std::int32_t>(transposed.run_of(entry))};
  }
};

}  // namespace cuembed::detail

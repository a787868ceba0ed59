// Faults in the data, as kernels record them, and the exceptions that they become.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace cuembed {

/// A call into the CUDA runtime failed.
struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A dynamic table has no row for an id that must have one.
struct UnknownId : std::out_of_range {
  using std::out_of_range::out_of_range;
};

/// A dynamic table's new ids need more rows than were reserved.
struct TableFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace detail {

enum class Operation : std::uint8_t {
  forward,
  transpose,
  backward,
  weights_grad,
  to_coo,
  table_set,
  step,
  apply,
  group_index_select,
  group_index_add,
  gemv,
  top_k,
  quantize,
  dequantize,
  cached_table,
  prefetch,
  fill,
  dynamic_table,
  // From here on, the jagged operations, whose offsets count rows and not indices.
  dense_to_jagged,
  jagged_to_dense,
  bag_ids
};

enum class FaultKind : std::uint8_t {
  none,
  index,          // bound: the table's rows
  bag_id,         // bound: the batch
  wrong_bag_id,   // bound: the bag that the offsets give
  offset_range,   // bound: the index count
  offset_falls,   // bound: the offset before it
  offsets_start,  // bound: unused
  offsets_end,    // bound: the index count
  capacity,       // value: the distinct rows; bound: the capacity
  not_finite,     // position: the row
  too_large,      // position: the row
  unknown_id,
  table_full,    // value: the rows needed; bound: the capacity
  too_many_ids,  // bound: max_rows
  stale_row,
};

struct Fault {
  FaultKind kind = FaultKind::none;
  std::int64_t value = 0;
  std::int64_t position = 0;
  std::int64_t bound = 0;
  /// The feature of a table set, or the member of a group, that a bad index belongs to. For
  /// the faults of a dynamic table, it is that table's index in its set.
  int feature = -1;
};

inline const char* name_of(Operation operation) {
  constexpr const char* names[] = {
      "forward",  "transpose", "backward",     "weights_grad",       "to_coo",
      "TableSet", "step",      "apply",        "group_index_select", "group_index_add",
      "gemv",     "top_k",     "quantize",     "dequantize",         "CachedTable",
      "prefetch", "fill",      "DynamicTable", "dense_to_jagged",    "jagged_to_dense",
      "bag_ids"};
  return names[static_cast<int>(operation)];
}

template <class... Pieces>
std::string join_text(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

/// It is out of line, and takes string literals as pointers, so that the many checks share a few
/// copies of it. That keeps them quick to compile.
template <class... Pieces>
// NOLINTNEXTLINE(performance-unnecessary-value-param)
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Operation operation, Pieces... pieces) {
  throw std::invalid_argument(join_text(name_of(operation), ": ", pieces...));
}

/// Throws `std::invalid_argument`, with the pieces joined as its message, unless `holds`.
template <class... Pieces>
void require(bool holds, Operation operation, const Pieces&... pieces) {
  if (!holds) refuse(operation, pieces...);
}

inline std::string describe(Operation operation, const Fault& fault) {
  const bool is_group =
      operation == Operation::group_index_select || operation == Operation::group_index_add;
  const bool is_jagged = operation >= Operation::dense_to_jagged;
  const char* const owner = is_group ? ", of member " : ", of feature ";
  const char* const counted = is_jagged ? " rows" : " indices";
  const char* const unless = is_jagged ? "" : ", unless partial is set to skip indices";
  const auto entry = [&](const char* what) {
    return join_text(what, " ", fault.value, " at position ", fault.position);
  };
  const std::string table = fault.feature < 0 ? "the table" : join_text("table ", fault.feature);
  switch (fault.kind) {
    case FaultKind::unknown_id:
      return join_text(entry("id"), " has no row");
    case FaultKind::table_full:
      return join_text(table, " needs ", fault.value, " rows for its new ids, but has room for ",
                       fault.bound, ", so nothing was admitted or updated; reserve more rows and, ",
                       "for a CUDA graph, capture it again");
    case FaultKind::too_many_ids:
      return join_text("the ids do not fit in max_rows, which is ", fault.bound,
                       ", beside the rows that were named since the last update");
    case FaultKind::stale_row:
      return join_text("the lookup named a row of ", table, " that has since been evicted, ",
                       "removed or loaded anew, so its gradient changes nothing");
    case FaultKind::index:
      return join_text(entry("index"),
                       fault.feature < 0 ? "" : join_text(owner, fault.feature, ","),
                       " is out of range for a table of ", fault.bound, " rows");
    case FaultKind::bag_id:
      return join_text(entry("bag id"), " of bag_ids is out of range for a batch of ", fault.bound);
    case FaultKind::wrong_bag_id:
      return join_text(entry("bag id"), " of bag_ids disagrees with the offsets, which give ",
                       fault.bound);
    case FaultKind::offset_range:
      return join_text(entry("offset"), " is out of range: offsets lie between 0 and the ",
                       fault.bound, counted);
    case FaultKind::offset_falls:
      return join_text(entry("offset"), " is below the ", fault.bound,
                       " before it: offsets never fall");
    case FaultKind::offsets_start:
      return join_text(entry("offset"), " is not 0: offsets start at 0", unless);
    case FaultKind::offsets_end:
      return join_text(entry("offset"), " is the last, but there are ", fault.bound, counted,
                       ": offsets need their closing entry (batch + 1 in all)", unless);
    case FaultKind::not_finite:
      return join_text("row ", fault.position, " of the table holds NaN or infinity");
    case FaultKind::too_large:
      return join_text("row ", fault.position,
                       " of the table is too large for its scale and bias, ",
                       "which are float16 in int4 and float32 in the other formats");
    default:
      return join_text("the gradient has ", fault.value, " distinct rows, but its capacity is ",
                       fault.bound);
  }
}

/// Throws `std::out_of_range` for a bad index, and `std::invalid_argument` for a fault that has no
/// exception of its own.
[[noreturn]] inline void throw_fault(Operation operation, const Fault& fault,
                                     const std::string& remark = {}) {
  const std::string message =
      join_text(name_of(operation), ": ", describe(operation, fault), remark);
  if (fault.kind == FaultKind::index) throw std::out_of_range(message);
  if (fault.kind == FaultKind::unknown_id) throw UnknownId(message);
  if (fault.kind == FaultKind::table_full) throw TableFull(message);
  throw std::invalid_argument(message);
}

struct PublishedFault {
  Fault fault;
  Operation operation;
  std::uint32_t ready;
};

}  // namespace detail

/// Where kernels record their first fault. Get one from a `CudaErrors`.
struct ErrorRecord {
  std::uint32_t* claim = nullptr;               // in device memory
  detail::PublishedFault* published = nullptr;  // in pinned host memory
};

}  // namespace cuembed

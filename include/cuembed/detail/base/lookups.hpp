// Bags as the kernels see them, and the rules for a valid index, offset and bag id.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/bags.hpp"
#include "cuembed/detail/base/errors.hpp"

namespace cuembed::detail {

using Layout = Bags::Layout;

template <class T>
CUEMBED_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
CUEMBED_HD constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// The standard library's are not device functions.
template <class T>
CUEMBED_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
CUEMBED_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

/// A binary search for the last i below `count` for which `holds(i)`; `holds(0)` is assumed. It
/// stays in range even if `holds` is not monotone.
CUEMBED_CALLS_EITHER_SIDE
template <class Integer, class Predicate>
CUEMBED_HD Integer last_where(Integer count, const Predicate& holds) {
  Integer found = 0;
  while (count > 1) {
    const Integer half = count / 2;
    if (holds(found + half)) found += half;
    count -= half;
  }
  return found;
}

/// The bits that numbers up to `largest` need.
CUEMBED_HD int bit_width(std::uint64_t largest) {
#if defined(__CUDA_ARCH__)
  return 64 - __clzll(static_cast<long long>(largest));
#else
  int bits = 0;
  for (; largest != 0; largest >>= 1) ++bits;
  return bits;
#endif
}

/// The fault, if any, of offset `i` among the `batch + 1` offsets into `nnz` entries.
CUEMBED_HD Fault offset_fault(InIntegers offsets, std::int64_t i, std::int64_t batch,
                              std::int64_t nnz, bool partial) {
  const std::int64_t value = offsets[i];
  if (value < 0 || value > nnz) return {FaultKind::offset_range, value, i, nnz};
  // A fall from an offset that is out of range is that offset's fault.
  if (i > 0 && value < offsets[i - 1] && offsets[i - 1] <= nnz) {
    return {FaultKind::offset_falls, value, i, offsets[i - 1]};
  }
  if (!partial && i == 0 && value != 0) return {FaultKind::offsets_start, value, i, 0};
  if (!partial && i == batch && value != nnz) return {FaultKind::offsets_end, value, i, nnz};
  return {};
}

/// In place of a row's number. The sort takes the first as padding. It finds the second bad too,
/// and so marks the transpose as faulty.
inline constexpr std::int64_t absent_row = -1;
inline constexpr std::int64_t bad_row = -2;

/// A batch's bags and their table's row count, in the form that kernels take by value.
/// `Mode::concat` appears as fixed bags of one index each.
struct Lookups {
  Layout layout = Layout::fixed;
  InIntegers indices;
  InIntegers offsets_or_ids;  // CSR offsets or COO bag ids
  InFloats weights;
  /// Set once COO entries have been sorted by bag. The offsets then index this list of positions.
  const std::int32_t* order = nullptr;
  std::int64_t num_rows = 0;
  std::int64_t padding = 0;
  std::int32_t nnz = 0;
  /// The index count to plan a launch for: `nnz`, or a guess where `nnz` is only an upper bound.
  std::int32_t expected_nnz = 0;
  std::int32_t batch = 0;
  std::int32_t hotness = 0;
  /// For one feature of a set: its number and, in the fixed layout, where its indices start.
  int feature = -1;
  std::int32_t first_position = 0;
  bool has_padding = false;
  bool partial = false;
  bool starts_at_zero = false;
  bool omits_last_offset = false;
  /// Lets a lone table's pooling do the work of `fill_bad_bags`, where that saves the launch.
  bool may_fill_bad_bags = false;

  CUEMBED_HD bool is_padding(std::int64_t index) const { return has_padding && index == padding; }
  CUEMBED_HD bool in_table(std::int64_t index) const {
    return static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(num_rows);
  }
  CUEMBED_HD bool is_present(std::int64_t index) const {
    return in_table(index) && !is_padding(index);
  }
  CUEMBED_HD bool is_bad(std::int64_t index) const {
    return !in_table(index) && !is_padding(index);
  }
  CUEMBED_HD bool in_batch(std::int64_t bag) const { return bag >= 0 && bag < batch; }

  CUEMBED_HD Fault index_fault(std::int64_t index, std::int64_t position) const {
    return {FaultKind::index, index, position, num_rows, feature};
  }
  CUEMBED_HD Fault bag_id_fault(std::int64_t position) const {
    return {FaultKind::bag_id, offsets_or_ids[position], position, batch};
  }

  CUEMBED_HD Fault offset_fault(std::int64_t i) const {
    if (i > last_stored_offset()) return {};
    const bool must_be_zero = starts_at_zero && i == 0 && offsets_or_ids[0] != 0;
    return detail::offset_fault(offsets_or_ids, i, batch, nnz, partial && !must_be_zero);
  }

  /// The number of the last CSR offset that is in memory.
  CUEMBED_HD std::int32_t last_stored_offset() const {
    return omits_last_offset ? batch - 1 : batch;
  }

  /// CSR offset `i`, clamped so that a bad one cannot lead outside the indices.
  CUEMBED_HD std::int32_t offset(std::int64_t i) const {
    if (i > last_stored_offset()) return nnz;
    const std::int64_t value = offsets_or_ids[i];
    if (value < 0) return 0;
    return value > nnz ? nnz : static_cast<std::int32_t>(value);
  }

  /// Where bag `i` of 0 to `batch` begins, in the fixed or the CSR layout.
  CUEMBED_HD std::int32_t begin_of(std::int64_t i) const {
    if (layout != Layout::fixed) return offset(i);
    return first_position + static_cast<std::int32_t>(i) * hotness;
  }

  /// Whether a position lies in a bag: partial offsets and bad bag ids leave some out.
  CUEMBED_HD bool covers(std::int32_t position) const {
    if (layout == Layout::csr)
      return batch > 0 && position >= offset(0) && position < offset(batch);
    return layout == Layout::fixed || in_batch(offsets_or_ids[position]);
  }

  /// The bag of a covered position.
  CUEMBED_HD std::int32_t bag_of(std::int32_t position) const {
    if (layout == Layout::fixed) return position / hotness;
    if (layout == Layout::coo) return static_cast<std::int32_t>(offsets_or_ids[position]);
    return last_where(batch, [&](std::int32_t bag) { return offsets_or_ids[bag] <= position; });
  }

  /// The same bags with `rows` for indices, among which `absent_row` is the padding.
  Lookups with_indices(InIntegers rows) const {
    Lookups resolved = *this;
    resolved.indices = rows;
    resolved.padding = absent_row;
    resolved.has_padding = true;
    return resolved;
  }
};

/// Bags for which the engine is not to compile its schedule for bags of one length.
struct RaggedLookups : Lookups {};

/// A plain lookup of `count` rows: fixed bags of one index each. `member` is its number in a group.
CUEMBED_HD Lookups lookup_of_rows(InIntegers rows, std::int64_t count, std::int64_t num_rows,
                                  int member = -1) {
  Lookups lookups;
  lookups.indices = rows;
  lookups.num_rows = num_rows;
  lookups.nnz = lookups.expected_nnz = lookups.batch = static_cast<std::int32_t>(count);
  lookups.hotness = 1;
  lookups.feature = member;
  return lookups;
}

// An enum may have been cast from any integer, and dispatch would take an unknown value for one of
// the known ones.

inline void check_mode(Operation operation, Mode mode) {
  require(mode <= Mode::concat, operation, "mode is ", static_cast<int>(mode),
          ", expected sum, mean, max or concat");
}

inline void check_dtype(Operation operation, const char* name, DType dtype) {
  require(dtype <= DType::float64, operation, "the DType of ", name, " is ",
          static_cast<int>(dtype), ", expected float32, float16, bfloat16 or float64");
}

/// Checks all that can be checked without reading the arrays, which may be on the GPU.
inline Lookups make_lookups(Operation operation, const Bags& bags, Mode mode,
                            std::int64_t num_rows) {
  const auto check = [&](bool holds, const auto&... pieces) {
    require(holds, operation, pieces...);
  };
  const Layout layout = bags.layout();
  check_mode(operation, mode);
  check_dtype(operation, "weights", bags.weights.dtype);
  check(layout <= Layout::coo, "the layout of the bags is ", static_cast<int>(layout),
        ", expected fixed, csr or coo");
  check(bags.batch() >= 0 && bags.nnz() >= 0, "the sizes of the bags must not be negative");
  check(bags.nnz() <= INT32_MAX, "a call takes fewer than 2^31 indices, got ", bags.nnz());
  check(bags.batch() < INT32_MAX, "a call takes fewer than 2^31 - 1 bags, got ", bags.batch());
  check(num_rows >= 0, "num_rows must not be negative, got ", num_rows);
  check(bags.indices() || bags.nnz() == 0, "indices is null");
  check(bags.cuts() || layout != Layout::csr, "offsets is null");
  check(bags.cuts() || layout != Layout::coo || bags.nnz() == 0, "bag_ids is null");
  check(!bags.partial || layout == Layout::csr, "partial applies only to bags with offsets");
  check(!bags.omits_last_offset || (layout == Layout::csr && bags.batch() > 0),
        "omits_last_offset applies only to 1 or more bags with offsets");
  check(mode != Mode::max || !bags.weights, "mode max takes no weights");
  check(mode != Mode::concat || layout == Layout::fixed,
        "mode concat pools nothing, so it takes no offsets or bag_ids");

  Lookups lookups;
  lookups.layout = layout;
  lookups.indices = bags.indices();
  lookups.offsets_or_ids = bags.cuts();
  lookups.weights = bags.weights;
  lookups.num_rows = num_rows;
  lookups.padding = bags.padding_idx.value_or(0);
  lookups.has_padding = bags.padding_idx.has_value();
  lookups.partial = bags.partial;
  lookups.starts_at_zero = bags.starts_at_zero;
  lookups.omits_last_offset = bags.omits_last_offset;
  lookups.nnz = lookups.expected_nnz = static_cast<std::int32_t>(bags.nnz());
  lookups.batch = static_cast<std::int32_t>(bags.output_rows(mode));
  if (layout == Layout::fixed && lookups.batch > 0) lookups.hotness = lookups.nnz / lookups.batch;
  return lookups;
}

/// `subject` is what was made on the other device, with its verb.
inline void check_device(Operation operation, const char* subject, bool is_on_gpu,
                         bool call_on_gpu) {
  require(is_on_gpu == call_on_gpu, operation, subject, " on the ", is_on_gpu ? "GPU" : "CPU",
          ", but this call runs on the ", call_on_gpu ? "GPU" : "CPU");
}

inline void check_index_count(Operation operation, std::int64_t nnz) {
  require(nnz >= 0 && nnz <= INT32_MAX, operation, "nnz is ", nnz, ", expected 0 to 2^31 - 1");
}

}  // namespace cuembed::detail

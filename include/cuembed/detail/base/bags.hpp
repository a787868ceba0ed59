// How a caller describes what to look up.
#pragma once

#include <cstdint>
#include <optional>

#include "cuembed/detail/base/views.hpp"

namespace cuembed {

/// What becomes of a bag's rows. `concat` pools nothing: it gives one output row for each index.
enum class Mode : std::uint8_t { sum, mean, max, concat };

/// What sums run in: float32 (float64 for such a table), or the table's own type.
enum class Sums : std::uint8_t { wide, table_type };

/// What the three layouts share. Make a `FixedBags`, `CsrBags` or `CooBags`.
class Bags {
 public:
  enum class Layout : std::uint8_t { fixed, csr, coo };

  /// One for each index, of any float type. Null stands for ones.
  InFloats weights;
  /// Indices equal to this count as absent. It may lie outside the table, as -1 does.
  std::optional<std::int64_t> padding_idx;
  /// Lets CSR offsets start after the first index and end before the last.
  bool partial = false;
  /// For serving. On a GPU, forward gives NaN for each bag with a bad index, and for all bags if an
  /// offset or a bag id is bad, which may cost one more launch. A quantized table always does.
  bool nan_if_bad = false;
  /// With `partial`, still requires the first offset to be 0.
  bool starts_at_zero = false;
  /// For one table's CSR bags, of which there is at least one. The offsets are then only the bags'
  /// starts, as PyTorch's are by default, and the last bag ends with the indices.
  bool omits_last_offset = false;

  Layout layout() const { return layout_; }
  InIntegers indices() const { return indices_; }
  /// The offsets of CSR bags, or the bag ids of COO bags.
  InIntegers cuts() const { return offsets_or_ids_; }
  std::int64_t nnz() const { return nnz_; }
  std::int64_t batch() const { return batch_; }
  std::int64_t output_rows(Mode mode) const { return mode == Mode::concat ? nnz_ : batch_; }

 protected:
  Bags(Layout layout, InIntegers indices, std::int64_t nnz, InIntegers offsets_or_ids,
       std::int64_t batch)
      : layout_(layout),
        indices_(indices),
        offsets_or_ids_(offsets_or_ids),
        nnz_(nnz),
        batch_(batch) {}

 private:
  Layout layout_;
  InIntegers indices_;
  InIntegers offsets_or_ids_;
  std::int64_t nnz_;
  std::int64_t batch_;
};

/// `batch` bags of `hotness` consecutive indices each.
struct FixedBags : Bags {
  FixedBags(InIntegers indices, std::int64_t batch, std::int64_t hotness)
      : Bags(Layout::fixed, indices, index_count(batch, hotness), nullptr, batch) {}

 private:
  // A product that is negative or overflows must stay invalid, for the call to refuse it.
  static std::int64_t index_count(std::int64_t batch, std::int64_t hotness) {
    if (batch < 0 || hotness < 0) return -1;
    return batch > 0 && hotness > INT64_MAX / batch ? INT64_MAX : batch * hotness;
  }
};

/// Bag b holds `indices[offsets[b]]` up to, but not including, `indices[offsets[b + 1]]`.
/// There are `batch + 1` offsets, from 0 to `nnz`, never falling.
struct CsrBags : Bags {
  CsrBags(InIntegers indices, std::int64_t nnz, InIntegers offsets, std::int64_t batch)
      : Bags(Layout::csr, indices, nnz, offsets, batch) {}
};

/// `indices[p]` belongs to bag `bag_ids[p]`. The bag ids may come in any order.
struct CooBags : Bags {
  CooBags(InIntegers indices, std::int64_t nnz, InIntegers bag_ids, std::int64_t batch)
      : Bags(Layout::coo, indices, nnz, bag_ids, batch) {}
};

}  // namespace cuembed

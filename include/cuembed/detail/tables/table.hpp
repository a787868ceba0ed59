// The one description of a table: where its rows lie, in which format, and how ids lead to them.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "cuembed/detail/tables/cache/cache.hpp"
#include "cuembed/detail/tables/dynamic/dynamic.hpp"
#include "cuembed/detail/tables/quantized/rows.hpp"

namespace cuembed {

template <class T>
class CachedTable;
template <class T>
class DynamicTable;

/// In place of an element type, this stands for rows in any `Quantization`.
struct Quantized;

namespace detail {

struct StorageFormat {
  /// The type of the rows' numbers. For quantized rows it is float32, which they are unpacked to.
  DType dtype = DType::float32;
  bool is_quantized = false;
  Quantization quantization = Quantization::int8;

  CUEMBED_HD bool operator==(StorageFormat other) const {
    return dtype == other.dtype && is_quantized == other.is_quantized &&
           quantization == other.quantization;
  }
};

/// Every kind of table that the public calls take converts to this.
struct Table {
  Table(InMatrix rows) : matrix(rows), format{rows.dtype} {}
  Table(OutMatrix rows) : Table(InMatrix(rows)) {}
  template <class T>
  Table(Matrix<T> rows) : Table(InMatrix(rows)) {}
  Table(const void* data, DType dtype, std::int64_t rows, std::int64_t width, std::int64_t stride)
      : Table(InMatrix(data, dtype, rows, width, stride)) {}
  Table(const QuantizedMatrix& rows)
      : matrix(as_planned(rows)), format{DType::float32, true, rows.format} {}
  Table(std::shared_ptr<Cache> own) : Table(own->view.host.rows) {
    if (own->quantization) format = {DType::float32, true, *own->quantization};
    cache = std::move(own);
  }
  template <class T>
  Table(const CachedTable<T>& cached) : Table(cached.cache()) {}
  Table(std::shared_ptr<Dynamic> own, bool frozen) : Table(own->view.rows) {
    dynamic = std::move(own);
    is_frozen = frozen;
  }
  template <class T>
  Table(const DynamicTable<T>& table) : Table(table.dynamic(), table.is_frozen()) {}

  /// Quantized rows are here `as_planned`. With a cache, this is the table behind it.
  InMatrix matrix;
  StorageFormat format;
  std::shared_ptr<Cache> cache;
  /// What turns raw ids into rows of `matrix`, if anything does.
  std::shared_ptr<Dynamic> dynamic;
  /// Whether a training lookup only finds ids, as any other lookup does.
  bool is_frozen = false;
};

/// Calls `f` with the rows as a `QuantizedMatrix` or an `InMatrix`.
template <class F>
auto with_rows(InMatrix matrix, StorageFormat format, const F& f) {
  return format.is_quantized ? f(as_quantized(matrix, format.quantization)) : f(matrix);
}

/// What the types of a call's arguments say about it. The operations are written once for all
/// tables and bags, and use this only to leave out the kernels that the call cannot need.
///
/// `T` is the tables' element type, `Quantized`, or void if any format may occur.
template <class T, bool lone, bool set, bool cached, bool dynamic, class AnyBags = Bags>
struct CallTraits {
  using Stored = Element<T>;
  static constexpr bool is_writable = !std::is_const_v<T> && !std::is_same_v<T, Quantized>;
  static constexpr bool may_be_lone = lone;
  static constexpr bool may_be_set = set;
  static constexpr bool may_be_cached = cached;
  static constexpr bool may_be_dynamic = dynamic;
  static constexpr bool may_be_fixed =
      !std::is_base_of_v<CsrBags, AnyBags> && !std::is_base_of_v<CooBags, AnyBags>;
  static constexpr bool may_be_coo =
      !std::is_base_of_v<CsrBags, AnyBags> && !std::is_base_of_v<FixedBags, AnyBags>;

  template <class Given>
  using WithBags = CallTraits<T, lone, set, cached, dynamic, Given>;
};

using AnyTraits = CallTraits<void, true, true, true, true>;

template <class T>
CallTraits<T, true, false, false, false> traits_for(const Matrix<T>&);
template <class Void>
CallTraits<Void, true, false, false, false> traits_for(const UntypedMatrix<Void>&);
CallTraits<Quantized, true, false, false, false> traits_for(const QuantizedMatrix&);
template <class T>
CallTraits<T, true, false, true, false> traits_for(const CachedTable<T>&);
template <class T>
CallTraits<T, true, false, false, true> traits_for(const DynamicTable<T>&);

/// Calls `f(Type<Source>{})` with the source that reads `format`. It compiles `f` only for the
/// sources that `Stored` allows.
template <class Stored, class F>
void with_source_type([[maybe_unused]] StorageFormat format, const F& f) {
  if constexpr (std::is_same_v<Stored, Quantized>) {
    with_format(format.quantization,
                [&](auto codes) { f(Type<QuantizedRows<decltype(codes)>>{}); });
  } else if constexpr (!std::is_void_v<Stored>) {
    f(Type<MatrixRows<Stored>>{});
  } else if (format.is_quantized) {
    with_source_type<Quantized>(format, f);
  } else {
    with_dtype(format.dtype,
               [&](auto type) { f(Type<MatrixRows<typename decltype(type)::type>>{}); });
  }
}

}  // namespace detail
}  // namespace cuembed

#include "cuembed/jagged.hpp"

#include <cmath>
#include <string>

#include "ops/operations.hpp"
#include "runtime/arguments.hpp"

namespace cuembed::python {
namespace {

/// An array whose first axes number its rows. The others, if any, make up a row.
class Rows {
 public:
  /// It is copied only if its rows are not contiguous, or of a type that the kernels lack.
  Rows(Call& call, Argument argument, int axes, const char* expected) : axes_(axes) {
    array_ = import_small(call, argument);
    if (array_ && !array_.holds_floats() && !array_.holds_integers()) {
      call.fail(PyExc_TypeError, argument.name, " has type ", array_.type_name(),
                ", expected floats or integers");
    }
    if (array_) check_width(call, argument.name, size_from(axes));
    if (array_ && array_.holds_integers()) {
      take_integers(call, argument);
    } else if (!array_ || !array_.float_type() || !is_ready()) {
      array_ = call.convert(argument, call.framework_of(argument), false);
    }
    call.require_shape(array_.ndim() >= axes && size_from(axes) > 0, argument.name, array_,
                       expected, " with a width of 1 or more");
  }

  const Array& array() const { return array_; }
  /// For integers, the float type that carries their bits.
  DType dtype() const {
    return array_.holds_integers() ? detail::carrier_type(array_.element_bits() / 8)
                                   : array_.floats().dtype;
  }

  Array allocate(Call& call, const Shape& leading) const {
    return call.allocate(with_rows(leading), array_.type_name().c_str());
  }

  /// What the call returns for an array from `allocate`.
  nb::object result(const Call& call, const Array& out) const {
    if (!is_widened_) return out.object();
    return call.framework_of({out.object(), "the result"})
        .adapter.attr("astype")(out.object(), integer_type_.c_str());
  }

  /// Eight bytes of `pad`s. An integer is taken exactly, or not at all.
  std::uint64_t repeated(const Call& call, nb::handle pad) const {
    double number = 0;
    if (!nb::try_cast(pad, number)) {
      call.fail(PyExc_TypeError, "pad is ", nb::repr(pad).c_str(), ", expected a number");
    }
    if (!array_.holds_integers()) return detail::repeated(number, dtype());
    const bool is_whole = std::isfinite(number) && number == std::floor(number);
    const nb::int_ whole = is_whole ? nb::int_(pad) : nb::int_(0);
    const std::uint64_t ones = UINT64_MAX >> (64 - (is_widened_ ? 8 : array_.element_bits()));
    const bool is_signed = integer_type_[0] == 'i';
    const nb::int_ highest(is_signed ? ones / 2 : ones);
    call.require(is_whole && whole <= highest && whole >= (is_signed ? ~highest : nb::int_(0)),
                 "pad is ", nb::repr(pad).c_str(), ", which values of type ", integer_type_,
                 " cannot hold");
    const std::uint64_t bits = PyLong_AsUnsignedLongLongMask(whole.ptr());
    if (dtype() == DType::float64) return bits;
    return dtype() == DType::float32 ? detail::repeated_integer(static_cast<std::uint32_t>(bits))
                                     : detail::repeated_integer(static_cast<std::uint16_t>(bits));
  }

  /// The rows along the last of the first axes.
  InMatrix matrix() const {
    return {array_.data(), dtype(), array_.extent(axes_ - 1), size_from(axes_), step(axes_ - 1)};
  }
  InDense dense() const { return {matrix(), array_.extent(0), step(0)}; }

 private:
  /// Unlike indices, these keep their type and all their bits.
  void take_integers(Call& call, Argument argument) {
    const Framework& framework = call.framework_of(argument);
    integer_type_ = array_.type_name();
    // The row copy moves two bytes or more at a time.
    is_widened_ = array_.element_bits() == 8;
    if (!is_widened_ && is_ready()) return;
    const nb::object copy = call.on_behalf_of(argument.name, [&] {
      return framework.adapter.attr("contiguous")(argument.object,
                                                  is_widened_ ? "int16" : integer_type_.c_str());
    });
    array_ = import_small(call, {copy, argument.name});
    call.require(array_ && is_ready(), argument.name, " could not be made contiguous");
  }

  Shape with_rows(Shape leading) const {
    for (int axis = axes_; axis < array_.ndim(); ++axis) leading.push_back(array_.extent(axis));
    return leading;
  }

  std::int64_t size_from(int first) const {
    std::int64_t size = 1;
    for (int axis = first; axis < array_.ndim(); ++axis) size *= array_.extent(axis);
    return size;
  }

  std::int64_t step(int axis) const {
    const Shape strides = array_.strides();
    const bool matters = !strides.empty() && array_.extent(axis) > 1 && array_.size() > 0;
    return matters ? strides[axis] : size_from(axis + 1);
  }

  bool is_ready() const {
    for (int axis = axes_; axis < array_.ndim(); ++axis) {
      if (step(axis) != size_from(axis + 1)) return false;
    }
    return array_.is_aligned();
  }

  Array array_;
  int axes_;
  /// The type of the caller's array, if it holds integers.
  std::string integer_type_;
  bool is_widened_ = false;
};

Window make_window(bool keeps_last, bool pads_left) {
  return {keeps_last ? Keep::last : Keep::first,
          pads_left ? PaddingSide::left : PaddingSide::right};
}

Array read_offsets(Call& call, nb::handle object) {
  Array offsets = read_integers(call, {object, "offsets"});
  call.require_shape(offsets.ndim() == 1 && offsets.size() > 0, "offsets", offsets,
                     "one axis of batch + 1 entries from 0");
  call.require(offsets.size() <= INT32_MAX, "there are ", offsets.size() - 1,
               " sequences, expected 0 to 2^31 - 2");
  return offsets;
}

/// The given total, or else the last offset.
std::int64_t read_total(const Call& call, std::optional<std::int64_t> given, const Array& offsets) {
  if (given) {
    call.require(*given >= 0, "total is ", *given, ", expected 0 or more");
    return *given;
  }
  call.refuse_under_capture("a call", "without total waits for the last offset");
  const std::int64_t position = offsets.size() - 1;
  const InIntegers last = offsets.input_integers().from(position);
  std::int64_t wide = 0;
  std::int32_t narrow = 0;
  last.is_64_bit ? call.read(&wide, last.data, sizeof(wide))
                 : call.read(&narrow, last.data, sizeof(narrow));
  const std::int64_t total = last.is_64_bit ? wide : narrow;
  call.require(total >= 0, "offset ", total, " at position ", position, " is negative");
  return total;
}

nb::object call_dense_to_jagged(nb::handle frameworks, nb::handle dense_object,
                                nb::handle offsets_object, nb::handle total_object,
                                nb::handle ids_object, bool keeps_last, bool pads_left,
                                nb::handle stream) {
  const Argument given{dense_object, "dense"};
  Call call("dense_to_jagged", frameworks, {given, {offsets_object, "offsets"}}, stream);
  const Rows rows(call, given, 2, "(batch, length, ...)");
  const InDense dense = rows.dense();
  call.require(dense.first.rows <= INT32_MAX, "dense has length ", dense.first.rows,
               ", expected 0 to 2^31 - 1");
  const Array offsets = read_offsets(call, offsets_object);
  call.require(offsets.size() == dense.batch + 1, "offsets has ", offsets.size(),
               " entries, but the ", dense.batch, " sequences of dense need ", dense.batch + 1);
  std::optional<std::int64_t> known = read_integer(call, {total_object, "total"});
  Array ids;
  if (!ids_object.is_none()) {
    ids = read_integers(call, {ids_object, "bag_ids"});
    known = known.value_or(ids.size());
  }
  const std::int64_t total = read_total(call, known, offsets);
  if (ids) check_shape(call, "bag_ids", ids, {total});

  const Array out = rows.allocate(call, {total});
  const OutMatrix values{out.data(), rows.dtype(), total, dense.first.width, dense.first.width};
  call.run(no_scratch, [&](const auto& device) {
    dense_to_jagged(device, dense, offsets.input_integers(), values,
                    ids ? ids.input_integers() : nullptr, make_window(keeps_last, pads_left));
  });
  return rows.result(call, out);
}

nb::object call_jagged_to_dense(nb::handle frameworks, nb::handle values_object,
                                nb::handle offsets_object, nb::handle max_length,
                                nb::handle pad_object, bool keeps_last, bool pads_left,
                                nb::handle stream) {
  const Argument given{values_object, "values"};
  Call call("jagged_to_dense", frameworks, {given, {offsets_object, "offsets"}}, stream);
  const Rows rows(call, given, 1, "(total, ...)");
  const InMatrix values = rows.matrix();
  const Array offsets = read_offsets(call, offsets_object);
  const std::optional<std::int64_t> length = read_integer(call, {max_length, "max_length"});
  if (!length) call.fail(PyExc_TypeError, "max_length is None, expected an integer");
  call.require(*length >= 0 && *length <= INT32_MAX, "max_length is ", *length,
               ", expected 0 or more and below 2^31");
  const std::uint64_t pad = rows.repeated(call, pad_object);

  const std::int64_t batch = offsets.size() - 1;
  const Array out = rows.allocate(call, {batch, *length});
  const OutDense dense{{out.data(), values.dtype, *length, values.width, values.width},
                       batch,
                       *length * values.width};
  call.run(no_scratch, [&](const auto& device) {
    detail::run_jagged_to_dense(device, values, offsets.input_integers(), dense, pad,
                                make_window(keeps_last, pads_left));
  });
  return rows.result(call, out);
}

nb::object call_bag_ids(nb::handle frameworks, nb::handle offsets_object, nb::handle total_object,
                        nb::handle stream) {
  Call call("bag_ids", frameworks, {{offsets_object, "offsets"}}, stream);
  const Array offsets = read_offsets(call, offsets_object);
  const std::int64_t total = read_total(call, read_integer(call, {total_object, "total"}), offsets);
  const InIntegers bounds = offsets.input_integers();
  const Array ids = call.allocate({total}, bounds.is_64_bit ? "index" : "int32");
  call.run(no_scratch, [&](const auto& device) {
    bag_ids(device, bounds, offsets.size() - 1, ids.integers(), total);
  });
  return ids.object();
}

}  // namespace

void bind_jagged(nb::module_& module) {
  define(module, "dense_to_jagged", call_dense_to_jagged);
  define(module, "jagged_to_dense", call_jagged_to_dense);
  define(module, "bag_ids", call_bag_ids);
}

}  // namespace cuembed::python

#include "ops/batch.hpp"

namespace cuembed::python {

BatchArguments::BatchArguments(const nb::tuple& all)
    : indices{all[0], "indices"},
      offsets{all[1], "offsets"},
      mode{all[2], "mode"},
      weights{all[3], "weights"},
      padding_idx{all[4], "padding_idx"},
      bag_ids{all[5], "bag_ids"},
      batch_size{all[6], "batch_size"},
      partial{all[7], "partial"},
      nan_if_bad{all[8], "nan_if_bad"},
      lengths(all.size() > 9 ? nb::handle(all[9]) : nb::handle(Py_None)) {}

Batch::Batch(Call& call, const BatchArguments& given, const detail::Tables& tables)
    : mode_(tables.mode()),
      features_(tables.is_set() ? tables.feature_count() : 0),
      indices_(tables.dynamic ? read_ids(call, given.indices) : read_integers(call, given.indices)),
      bags_(read_layout(call, given)) {
  check_batch_size(call, given);
  if (given.weights.is_given()) {
    call.require(mode_ != Mode::max, "mode max takes no weights");
    weights_ = read_weights(call, given.weights.object);
    check_shape(call, "weights", weights_, indices_.shape());
    bags_.weights = weights_.input_floats();
  }
  const bool is_raw = tables.dynamic && given.padding_idx.is_given();
  const nb::object padding =
      is_raw ? call.as_signed(given.padding_idx) : nb::borrow(given.padding_idx.object);
  bags_.padding_idx = read_integer(call, {padding, given.padding_idx.name});
  bags_.omits_last_offset = given.has_only_starts();
  bags_.partial = !bags_.omits_last_offset && static_cast<bool>(nb::bool_(given.partial.object));
  bags_.starts_at_zero = given.has_open_end();
  bags_.nan_if_bad = given.nan_if_bad.object.is(nb::handle(Py_True));
  // The operation checks these too, but only after a result of that size has been allocated.
  call.require(bags_.nnz() <= INT32_MAX, "a call takes fewer than 2^31 indices, got ", bags_.nnz());
  call.require(bags_.batch() < INT32_MAX, "a call takes fewer than 2^31 - 1 bags, got ",
               bags_.batch());
}

void Batch::check_batch_size(const Call& call, const BatchArguments& given) const {
  const char* source = given.offsets.is_given() ? "offsets (batch + 1 of them)" : "indices";
  if (features_ > 0) {
    source = given.offsets.is_given() ? "offsets (features * batch + 1 of them)" : "indices";
    call.require_shape(indices_.ndim() <= 2 || indices_.extent(0) == features_, "indices", indices_,
                       "(features, batch, hotness) with ", features_, " features");
    call.require(bags_.batch() % features_ == 0, "the ", source, " make ", bags_.batch(),
                 " bags, which is no multiple of the ", features_, " features");
  }
  if (const auto size = read_integer(call, given.batch_size)) {
    const std::int64_t samples = bags_.batch() / bags_per_sample();
    call.require(*size == samples, "batch_size is ", *size, ", but the ", source, " make ", samples,
                 features_ > 0 ? " bags for each feature" : " bags");
  }
}

Bags Batch::read_layout(Call& call, const BatchArguments& given) {
  const InIntegers indices = indices_.input_integers();
  const std::int64_t nnz = indices_.size();
  const bool is_csr = given.offsets.is_given();
  const bool is_coo = given.bag_ids.is_given();
  if (!is_csr && !is_coo) {
    if (indices_.ndim() >= 2) {
      return FixedBags(indices, indices_.rows(), indices_.extent(indices_.ndim() - 1));
    }
    if (features_ > 0) {
      call.fail(PyExc_ValueError, "indices has shape ", to_text(indices_.shape()),
                " and nothing cuts it into the features' bags: give offsets, or indices of shape "
                "(features, batch, hotness)");
    }
    if (mode_ == Mode::concat) return FixedBags(indices, nnz, 1);
    call.fail(PyExc_ValueError, "indices has shape ", to_text(indices_.shape()),
              " and nothing cuts it into bags: give offsets, or bag_ids, or indices of shape "
              "(batch, hotness); for a plain lookup use mode 'concat'");
  }
  call.require(!is_csr || !is_coo, "both offsets and bag_ids were given, expected one of them");
  call.require(mode_ != Mode::concat || (is_csr && features_ > 0),
               "mode concat pools nothing, so it takes no ", is_csr ? "offsets" : "bag_ids");
  call.require_shape(indices_.ndim() == 1, "indices", indices_, "one axis with ",
                     is_csr ? "offsets" : "bag_ids");
  offsets_or_ids_ = read_integers(call, is_csr ? given.offsets : given.bag_ids);
  if (is_csr) {
    call.require_shape(offsets_or_ids_.ndim() == 1, "offsets", offsets_or_ids_, "one axis");
    call.require(offsets_or_ids_.size() > 0, "offsets is empty, expected batch + 1 entries from 0");
    const std::int64_t batch = offsets_or_ids_.size() - (given.has_only_starts() ? 0 : 1);
    return CsrBags(indices, nnz, offsets_or_ids_.input_integers(), batch);
  }
  check_shape(call, "bag_ids", offsets_or_ids_, {nnz});
  const std::optional<std::int64_t> size = read_integer(call, given.batch_size);
  if (!size) call.fail(PyExc_ValueError, "bag_ids needs batch_size, as the last bags may be empty");
  call.require(*size >= 0, "batch_size is ", *size, ", expected 0 or more");
  call.require(*size < INT32_MAX, "a call takes fewer than 2^31 - 1 bags, got ", *size);
  return CooBags(indices, nnz, offsets_or_ids_.input_integers(), *size * bags_per_sample());
}

Shape Batch::leading_shape() const {
  const bool is_set = features_ > 0;
  Shape shape;
  // This leaves room for the output's last axis.
  shape.reserve(indices_.ndim() + 1);
  if (is_set && mode_ == Mode::concat) {
    shape.push_back(bags_.nnz());
  } else if (offsets_or_ids_ || (is_set && indices_.ndim() == 2)) {
    shape.push_back(bags_.batch() / bags_per_sample());
  } else {
    const int end = mode_ == Mode::concat ? indices_.ndim() : indices_.ndim() - 1;
    for (int axis = is_set ? 1 : 0; axis < end; ++axis) shape.push_back(indices_.extent(axis));
  }
  return shape;
}

Shape Batch::output_shape(std::int64_t width) const {
  Shape shape = leading_shape();
  shape.push_back(width);
  return shape;
}

}  // namespace cuembed::python

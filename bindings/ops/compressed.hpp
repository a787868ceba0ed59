// The arrays of a new `SparseGrad`.
#pragma once

#include "cuembed/detail/engine/transposed.hpp"
#include "runtime/call.hpp"

namespace cuembed::python {

class Compressed {
 public:
  /// Allocates what needs no count, so that less is left to do after a wait for it.
  explicit Compressed(Call& call)
      : count_(call.allocate({}, "index")), faulty_(call.allocate({}, "int32")) {}

  CompressedGrad allocate(Call& call, std::int64_t slots, std::int64_t width, DType dtype) {
    rows_ = call.allocate({slots}, "index");
    values_ = call.allocate({slots, width}, name_of(dtype));
    return {rows_.integers(), values_.matrix(), count_.integers(),
            static_cast<std::int32_t*>(faulty_.data())};
  }

  nb::tuple parts() const {
    return nb::make_tuple(rows_.object(), values_.object(), count_.object(), faulty_.object());
  }

 private:
  Array count_;
  Array faulty_;
  Array rows_;
  Array values_;
};

}  // namespace cuembed::python

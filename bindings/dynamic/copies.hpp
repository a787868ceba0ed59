// Copies between a dynamic table's arrays and Python's, by row number. Checkpoints use these.
#pragma once

#include "cuembed/detail/tables/dynamic/edits.hpp"
#include "runtime/arguments.hpp"

namespace cuembed::python {

/// An array of a table, with the type and the shape that its rows have in Python.
struct OwnArray {
  detail::ByteRows rows;
  const char* element;
  Shape row_shape;
};

/// Reads the rows that `numbers` lists, or all if that is None. With `values`, it writes those to
/// the rows instead, and returns None.
nb::object copy_numbered_rows(Call& call, const OwnArray& own, nb::handle numbers,
                              nb::handle values);

}  // namespace cuembed::python

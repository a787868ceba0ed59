// Typed arrays on a machine, and their way from and to the host.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cuembed/cuembed.hpp"
#include "reference.hpp"
#include "workload.hpp"

/// All its bytes are set, which is NaN or -1, so that an unwritten result fails its check.
template <class T, class Machine>
T* make_array(Machine& machine, std::int64_t count, int byte = 0xff) {
  const std::size_t bytes = std::max<std::int64_t>(count, 1) * sizeof(T);
  void* memory = machine.allocate(bytes);
  machine.fill(memory, byte, bytes);
  return static_cast<T*>(memory);
}

template <class T, class Machine>
cuembed::Matrix<T> make_matrix(Machine& machine, std::int64_t rows, std::int64_t width,
                               int byte = 0xff) {
  return {make_array<T>(machine, rows * width, byte), rows, width};
}

template <class To, class From>
std::vector<To> converted(const From* values, std::int64_t count) {
  std::vector<To> result(count);
  std::transform(values, values + count, result.begin(),
                 [](From value) { return cuembed::cast<To>(value); });
  return result;
}

template <class T, class Machine, class From>
void copy_in(Machine& machine, T* to, const From* from, std::int64_t count) {
  if (count > 0) machine.copy(to, converted<T>(from, count).data(), count * sizeof(T));
}

template <class T, class Machine, class From>
T* upload(Machine& machine, const std::vector<From>& values) {
  const auto count = static_cast<std::int64_t>(values.size());
  T* array = make_array<T>(machine, count);
  copy_in(machine, array, values.data(), count);
  return array;
}

template <class T, class Machine>
void fill_matrix(Machine& machine, cuembed::Matrix<T> matrix, const RepeatingMatrix& pattern) {
  const std::int64_t count = matrix.rows * matrix.width;
  std::int64_t filled = std::min(count, RepeatingMatrix::period);
  copy_in(machine, matrix.data, pattern.values.data(), filled);
  for (; filled < count; filled *= 2) {
    machine.copy(matrix.data + filled, matrix.data, std::min(filled, count - filled) * sizeof(T));
  }
}

template <class As, class Machine, class T>
std::vector<As> download(Machine& machine, const T* array, std::int64_t count) {
  std::vector<T> values(count);
  if (count > 0) machine.copy(values.data(), array, count * sizeof(T));
  return converted<As>(values.data(), count);
}

/// Fetches a few megabytes at a time, since a full gradient is as large as its table.
template <class T, class Machine>
RowReader read_rows(Machine& machine, cuembed::Matrix<T> matrix) {
  const std::int64_t together = (1 << 20) / matrix.width + 1;
  return [&machine, matrix, together, piece = std::vector<float>()](std::int64_t row) mutable {
    if (row % together == 0) {
      const std::int64_t rows = std::min(together, matrix.rows - row);
      piece = download<float>(machine, matrix.row(row), rows * matrix.width);
    }
    return piece.data() + row % together * matrix.width;
  };
}

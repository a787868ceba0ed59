#include "support/reference.hpp"

#include <cmath>
#include <set>

namespace cuembed::test {
namespace {

/// The bag of each position, or -1.
Integers bags_of(const Batch& batch, Mode mode) {
  if (batch.layout == Bags::Layout::coo) return batch.cuts;
  Integers bags(batch.nnz(), -1);
  if (batch.layout == Bags::Layout::csr) {
    for (std::int64_t bag = 0; bag < batch.size; ++bag) {
      for (std::int64_t p = batch.cuts[bag]; p < batch.cuts[bag + 1]; ++p) bags[p] = bag;
    }
  } else {
    for (std::int64_t p = 0; p < batch.nnz(); ++p) {
      bags[p] = p / (batch.nnz() / batch.output_rows(mode));
    }
  }
  return bags;
}

/// Calls `f(entry, column)` for each table element that reaches the output.
template <class F>
void for_each_term(const Dense& table, const Batch& batch, Mode mode, const F& f) {
  const std::vector<Entry> entries = reference::entries(batch, mode, table.rows);
  if (mode != Mode::max) {
    for (const Entry& entry : entries) {
      for (std::int64_t column = 0; column < table.width; ++column) f(entry, column);
    }
    return;
  }
  for (std::int64_t column = 0; column < table.width; ++column) {
    std::vector<const Entry*> winners(batch.size);
    for (const Entry& entry : entries) {
      const Entry*& winner = winners[entry.bag];
      if (winner == nullptr || table.at(entry.row, column) > table.at(winner->row, column)) {
        winner = &entry;
      }
    }
    for (const Entry* winner : winners) {
      if (winner != nullptr) f(*winner, column);
    }
  }
}

/// The largest relative error of one rounding.
double roundoff(DType dtype) {
  constexpr double by_dtype[] = {0x1p-24, 0x1p-11, 0x1p-8, 0x1p-53};
  return by_dtype[static_cast<int>(dtype)];
}

}  // namespace

void Expected::add(std::int64_t row, std::int64_t column, double term) {
  exact.at(row, column) += term;
  magnitude.at(row, column) += std::abs(term);
  terms.at(row, column) += 1;
}

Expected Expected::select(const Integers& rows) const {
  Expected result{{static_cast<std::int64_t>(rows.size()), exact.width}};
  for (std::int64_t i = 0; i < result.exact.rows; ++i) {
    for (std::int64_t column = 0; column < exact.width; ++column) {
      result.exact.at(i, column) = exact.at(rows[i], column);
      result.magnitude.at(i, column) = magnitude.at(rows[i], column);
      result.terms.at(i, column) = terms.at(rows[i], column);
    }
  }
  return result;
}

std::vector<Entry> reference::entries(const Batch& batch, Mode mode, std::int64_t num_rows) {
  const Integers bags = bags_of(batch, mode);
  std::vector<Entry> result;
  Numbers totals(batch.output_rows(mode));
  for (std::int64_t p = 0; p < batch.nnz(); ++p) {
    const std::int64_t row = batch.indices[p];
    if (row == batch.padding_idx || row < 0 || row >= num_rows) continue;
    if (bags[p] < 0 || bags[p] >= batch.output_rows(mode)) continue;
    result.push_back({p, row, bags[p], batch.weights ? batch.weights->values[p] : 1, 0});
    totals[bags[p]] += result.back().factor;
  }
  for (Entry& entry : result) {
    entry.total = totals[entry.bag];
    if (mode == Mode::mean) entry.factor = entry.total == 0 ? 0 : entry.factor / entry.total;
  }
  return result;
}

Integers reference::distinct_rows(const Batch& batch, std::int64_t num_rows) {
  std::set<std::int64_t> rows;
  for (const Entry& entry : entries(batch, Mode::sum, num_rows)) rows.insert(entry.row);
  return {rows.begin(), rows.end()};
}

Expected reference::forward(const Dense& table, const Batch& batch, Mode mode) {
  Expected out{{batch.output_rows(mode), table.width}};
  for_each_term(table, batch, mode, [&](const Entry& entry, std::int64_t column) {
    out.add(entry.bag, column, entry.factor * table.at(entry.row, column));
  });
  return out;
}

Expected reference::backward(const Dense& grad_output, const Dense& table, const Batch& batch,
                             Mode mode) {
  Expected grad{{table.rows, table.width}};
  for_each_term(table, batch, mode, [&](const Entry& entry, std::int64_t column) {
    grad.add(entry.row, column, entry.factor * grad_output.at(entry.bag, column));
  });
  return grad;
}

Expected reference::weights_grad(const Dense& grad_output, const Dense& table, const Batch& batch,
                                 Mode mode) {
  const Expected out = forward(table, batch, mode);
  Expected grad{{batch.nnz(), 1}};
  for_each_term(table, batch, mode, [&](const Entry& entry, std::int64_t column) {
    const double upstream = grad_output.at(entry.bag, column);
    if (mode != Mode::mean) {
      grad.add(entry.position, 0, upstream * table.at(entry.row, column));
    } else if (entry.total != 0) {
      // The derivative of a weighted mean by one weight is (the row - the mean) / the total.
      const double scale = upstream / entry.total;
      grad.add(entry.position, 0, scale * table.at(entry.row, column));
      grad.exact.at(entry.position, 0) -= scale * out.exact.at(entry.bag, column);
      grad.magnitude.at(entry.position, 0) += std::abs(scale) * out.magnitude.at(entry.bag, column);
      if (column == 0) grad.terms.at(entry.position, 0) += out.terms.at(entry.bag, 0);
    }
  });
  return grad;
}

testing::AssertionResult matches(const Dense& result, const Expected& expected, DType source) {
  if (result.rows != expected.exact.rows || result.width != expected.exact.width) {
    return testing::AssertionFailure() << "got " << result << ", expected " << expected.exact;
  }
  const DType dtype = result.format.dtype;
  const double sum_roundoff = roundoff(source == DType::float64 ? source : DType::float32);
  const double subnormal_error = dtype == DType::float16 ? 0x1p-25 : 0;
  for (std::size_t i = 0; i < result.values.size(); ++i) {
    const double exact = expected.exact.values[i];
    // Each term rounds in the sum and in a mean's divisor.
    const double sum_error = (2 * expected.terms.values[i] + 4) * sum_roundoff;
    const double allowed = roundoff(dtype) * std::abs(exact) +
                           sum_error * expected.magnitude.values[i] + subnormal_error;
    if (std::abs(result.values[i] - exact) <= allowed) continue;
    return testing::AssertionFailure()
           << "row " << i / result.width << ", column " << i % result.width << " of a "
           << name_of(dtype) << " result of " << result.rows << " x " << result.width << " is "
           << result.values[i] << ", expected " << exact << " within " << allowed;
  }
  return testing::AssertionSuccess();
}

}  // namespace cuembed::test

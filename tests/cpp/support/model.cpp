#include "support/model.hpp"

#include <algorithm>
#include <cmath>
#include <set>

namespace cuembed::test {
namespace {

/// One feature's bags, as a batch for its table alone. Other features' indices are in no bag.
Batch batch_of_feature(const Model& model, const Batch& batch, std::size_t feature) {
  const std::int64_t size = batch.size / static_cast<std::int64_t>(model.features.size());
  Batch own = batch;
  own.layout = Bags::Layout::coo;
  own.size = model.output_rows(batch);
  own.cuts.assign(batch.nnz(), -1);
  for (const Entry& entry : reference::entries(batch, Mode::sum, INT64_MAX)) {
    if (static_cast<std::size_t>(entry.bag / size) != feature) continue;
    own.cuts[entry.position] = model.has(Mode::concat) ? entry.position : entry.bag % size;
  }
  return own;
}

/// Calls `f(feature, its batch, its first column of the output)`.
template <class F>
void for_each_feature(const Model& model, const Batch& batch, const F& f) {
  std::int64_t column = 0;
  for (std::size_t i = 0; i < model.features.size(); ++i) {
    const Feature feature = model.features[i];
    f(feature, batch_of_feature(model, batch, i), column);
    if (feature.mode != Mode::concat) column += model.tables[feature.table].width;
  }
}

Expected zeros(std::int64_t rows, std::int64_t width) {
  const Dense matrix{rows, width};
  return {matrix, matrix, matrix};
}

void add_into(Expected& whole, std::int64_t first_column, const Expected& part) {
  for (Dense Expected::* kind : {&Expected::exact, &Expected::magnitude, &Expected::terms}) {
    for (std::int64_t row = 0; row < part.exact.rows; ++row) {
      for (std::int64_t column = 0; column < part.exact.width; ++column) {
        (whole.*kind).at(row, first_column + column) += (part.*kind).at(row, column);
      }
    }
  }
}

/// Stays as it is but for the elements that are `set`.
struct Updated {
  explicit Updated(const Dense& start) : before(start), after(zeros(start.rows, start.width)) {
    after.exact = start;
  }

  /// The element becomes the sum of `terms`, through at most this many roundings.
  double set(std::int64_t element, const Numbers& terms, double roundings = 16) {
    after.exact.values[element] = 0;
    for (const double term : terms) after.add(0, element, term);
    after.terms.values[element] = roundings;
    return after.exact.values[element];
  }

  const Dense& before;
  Expected after;
};

/// The formulas of optim/registry.hpp, and the layout of the state that optimizers.hpp promises.
struct RowUpdate {
  Updated& table;
  Updated& state;
  std::int64_t first;
  std::int64_t first_state;
  std::int64_t row_among_all;
  const double* g;
  double lr;
  double step;
  std::int64_t width = table.before.width;

  double w(std::int64_t i) const { return table.before.values[first + i]; }
  double kept(std::int64_t i) const { return state.before.values[i]; }

  void operator()(const Sgd& rule) const {
    for (std::int64_t i = 0; i < width; ++i) {
      const double carried = rule.momentum != 0 ? rule.momentum * kept(first_state + i) : 0;
      const double decay = rule.weight_decay * w(i);
      if (rule.momentum != 0) state.set(first_state + i, {carried, g[i], decay});
      table.set(first + i, {w(i), -lr * carried, -lr * g[i], -lr * decay});
    }
  }

  void operator()(const Adagrad& rule) const {
    for (std::int64_t i = 0; i < width; ++i) {
      const double sum = state.set(first_state + i, {kept(first_state + i), g[i] * g[i]});
      table.set(first + i, {w(i), -lr * g[i] / (std::sqrt(sum) + rule.eps)});
    }
  }

  void operator()(const RowwiseAdagrad& rule) const {
    const auto count = static_cast<double>(width);
    double mean = 0;
    for (std::int64_t i = 0; i < width; ++i) mean += g[i] * g[i] / count;
    const double sum = state.set(row_among_all, {kept(row_among_all), mean}, count + 4);
    for (std::int64_t i = 0; i < width; ++i) {
      table.set(first + i, {w(i), -lr * g[i] / (std::sqrt(sum) + rule.eps)}, count + 16);
    }
  }

  void operator()(const Adam& rule) const {
    const double rate =
        lr * std::sqrt(1 - std::pow(rule.beta2, step)) / (1 - std::pow(rule.beta1, step));
    for (std::int64_t i = 0; i < width; ++i) {
      const std::int64_t at_mean = first_state + i;
      const std::int64_t at_square = at_mean + state.before.width / 2;
      const Numbers mean{rule.beta1 * kept(at_mean), (1 - rule.beta1) * g[i]};
      state.set(at_mean, mean);
      const double square =
          state.set(at_square, {rule.beta2 * kept(at_square), (1 - rule.beta2) * g[i] * g[i]});
      const double scale = -rate / (std::sqrt(square) + rule.eps);
      table.set(first + i,
                {w(i) * (1 - lr * rule.decoupled_decay), scale * mean[0], scale * mean[1]});
    }
  }
};

}  // namespace

bool Model::has(Mode mode) const {
  return std::any_of(features.begin(), features.end(), [&](Feature f) { return f.mode == mode; });
}

std::int64_t Model::output_rows(const Batch& batch) const {
  return has(Mode::concat) ? batch.nnz() : batch.size / static_cast<std::int64_t>(features.size());
}

std::int64_t Model::output_width() const {
  if (has(Mode::concat)) return tables[features[0].table].width;
  std::int64_t width = 0;
  for (const Feature feature : features) width += tables[feature.table].width;
  return width;
}

std::vector<Shapes> awkward_shapes() {
  return {{"aligned", {64, 8, 32}, {DType::float16}},
          {"narrow", {2, 3, 1}, {DType::float32}},
          {"odd", {1, 50, 33}, {DType::bfloat16}},
          {"misaligned", {8, 136, 40}, {DType::float32, 1, 1}},
          {"wide", {4, 1040, 132}, {DType::float32, 4}},
          {"wide halves", {8, 520, 264}, {DType::bfloat16}},
          {"wide and odd", {2, 301, 259}, {DType::float16, 0, 1}},
          {"wide doubles", {6, 130, 66}, {DType::float64}}};
}

Model random_model(const Shapes& shapes, const std::vector<Mode>& modes) {
  constexpr std::int64_t rows[] = {201, 7, 5, 61};
  constexpr int width_of[] = {0, 1, 0, 2};
  Model model;
  for (int i = 0; i < 4; ++i) {
    const std::int64_t width = shapes.widths[modes[0] == Mode::concat ? 2 : width_of[i]];
    model.tables.push_back(random_matrix(rows[i], width, shapes.format, i));
  }
  for (const int table : {3, 0, 1, 3, 0}) {
    model.features.push_back({table, modes[model.features.size() % modes.size()]});
  }
  return model;
}

Batch random_batch(const Model& model, Bags::Layout layout, std::int64_t size,
                   std::int64_t hotness) {
  constexpr std::int64_t range = 1 << 20;
  const auto features = static_cast<std::int64_t>(model.features.size());
  Batch batch = random_batch(layout, features * size, hotness, range);
  for (const Entry& entry : reference::entries(batch, Mode::sum, range)) {
    const Dense& table = model.tables[model.features[entry.bag / size].table];
    batch.indices[entry.position] = entry.row * table.rows / range;
  }
  return batch;
}

Dense whole_numbers(std::int64_t rows, std::int64_t width, Format format, unsigned seed) {
  Dense result = random_matrix(rows, width, format, seed);
  for (double& x : result.values) x = std::round(2 * x);
  return result;
}

bool operator==(const Trained& a, const Trained& b) {
  return a.tables == b.tables && a.state == b.state && a.steps == b.steps;
}

Expected reference::forward(const Model& model, const Batch& batch) {
  Expected out = zeros(model.output_rows(batch), model.output_width());
  for_each_feature(model, batch, [&](Feature feature, const Batch& own, std::int64_t column) {
    add_into(out, column, forward(model.tables[feature.table], own, feature.mode));
  });
  return out;
}

std::vector<TableGradient> reference::backward(const Dense& grad_output, const Model& model,
                                               const Batch& batch) {
  std::vector<TableGradient> result;
  result.reserve(model.tables.size());
  for (const Dense& table : model.tables) result.push_back({zeros(table.rows, table.width), {}});
  for_each_feature(model, batch, [&](Feature feature, const Batch& own, std::int64_t column) {
    const Dense& table = model.tables[feature.table];
    Dense columns{grad_output.rows, table.width};
    for (std::int64_t row = 0; row < columns.rows; ++row) {
      for (std::int64_t i = 0; i < table.width; ++i) {
        columns.at(row, i) = grad_output.at(row, column + i);
      }
    }
    TableGradient& gradient = result[feature.table];
    add_into(gradient.sums, 0, backward(columns, table, own, feature.mode));
    std::set<std::int64_t> rows(gradient.rows.begin(), gradient.rows.end());
    for (const std::int64_t row : distinct_rows(own, table.rows)) rows.insert(row);
    gradient.rows.assign(rows.begin(), rows.end());
  });
  return result;
}

TableGradient reference::summed(const Stored& stored, const Dense& table) {
  Integers rows = stored.rows.value_or(Integers(stored.values.rows, -1));
  for (std::int64_t row = 0; !stored.rows && row < stored.values.rows; ++row) {
    for (std::int64_t column = 0; column < table.width; ++column) {
      if (stored.values.at(row, column) != 0) rows[row] = row;
    }
  }
  const Batch batch = fixed_bags(rows, stored.values.rows);
  return {backward(stored.values, table, batch, Mode::sum), distinct_rows(batch, table.rows)};
}

testing::AssertionResult is_update(const Trained& after, const Trained& before, const AnyRule& rule,
                                   double lr, const std::vector<TableGradient>& gradients) {
  if (after.steps != before.steps + 1) {
    return testing::AssertionFailure() << "step " << after.steps << " follows " << before.steps;
  }
  Updated state(before.state);
  std::int64_t rows_before = 0;
  std::int64_t floats_before = 0;
  for (std::size_t i = 0; i < before.tables.size(); ++i) {
    Updated table(before.tables[i]);
    const std::int64_t width = table.before.width;
    for (const std::int64_t row : gradients[i].rows) {
      std::visit(RowUpdate{table, state, row * width, floats_before + row * width,
                           rows_before + row, &gradients[i].sums.exact.values[row * width], lr,
                           static_cast<double>(after.steps)},
                 rule);
    }
    testing::AssertionResult result = matches(after.tables[i], table.after, DType::float32);
    if (!result) return result << ", in table " << i;
    rows_before += table.before.rows;
    floats_before += (table.before.rows * width + 3) / 4 * 4;
  }
  return matches(after.state, state.after, DType::float32) << ", in the state";
}

}  // namespace cuembed::test

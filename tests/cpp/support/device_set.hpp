// A `Model` and its optimizer on either back end. As in backend.hpp, all that a call writes is
// exactly as large as the library asks, and lies between guard bytes.
#pragma once

#include "support/backend.hpp"
#include "support/model.hpp"

namespace cuembed::test {

/// Outputs have the first table's format.
class DeviceSet {
 public:
  DeviceSet(const Backend& backend, const Model& model);

  Dense forward(const Batch& batch) const;
  OwnedTransposed forward_and_transpose(const Batch& batch) const;
  OwnedTransposed transpose(const Batch& batch) const;
  std::vector<Dense> backward(const Dense& grad_output, const OwnedTransposed& owned) const;
  std::vector<Dense> backward_accumulate(const Dense& grad_output, const OwnedTransposed& owned,
                                         const std::vector<Dense>& start) const;
  std::vector<Sparse> backward_compressed(const Dense& grad_output, const OwnedTransposed& owned,
                                          const Integers& capacities) const;

  template <class T>
  const TableSet<T>& as() const {
    return std::get<TableSet<T>>(view_);
  }

 private:
  friend class DeviceOptimizer;
  using AnySet =
      std::variant<TableSet<float>, TableSet<float16>, TableSet<bfloat16>, TableSet<double>>;

  AnySet describe(const std::vector<Feature>& features) const;
  const detail::Tables& layout() const;
  DeviceMatrix output_for(const Bags& bags) const;
  template <class F>
  void run(std::size_t scratch_bytes, const F& call) const;
  template <class F>
  void run_on_gradient(std::size_t scratch_bytes, InMatrix gradient, const F& call) const;
  template <class F>
  void run_backward(const Dense& grad_output, const OwnedTransposed& owned, const F& call) const;

  const Backend& backend_;
  Format format_;
  std::vector<DeviceMatrix> tables_;
  Memory storage_;
  AnySet view_;
};

/// A set of one table is updated through the calls for a lone table, and takes such a transpose.
class DeviceOptimizer {
 public:
  static constexpr double first_lr = 0.03;

  DeviceOptimizer(const DeviceSet& set, const AnyRule& rule, std::optional<std::int64_t> seed = {});

  void set_lr(double lr) { lr_.write(rows_of({lr}, 1)); }
  void step(const Dense& grad_output, const OwnedTransposed& owned) const;
  void apply(const std::vector<Stored>& gradients) const;
  Trained read() const;

  template <class Rule>
  Optimizer<Rule> with(const Rule& rule) const {
    return {rule, state_.view().width > 0 ? state_.as<float>().data : nullptr,
            lr_.as<double>().data, static_cast<std::int64_t*>(steps_.view().data),
            seed_ ? static_cast<std::int64_t*>(seed_->view().data) : nullptr};
  }

 private:
  template <class F>
  void run(std::size_t scratch_bytes, InMatrix gradient, const F& call) const;

  const DeviceSet& set_;
  AnyRule rule_;
  DeviceMatrix state_;
  DeviceMatrix lr_;
  DeviceIntegers steps_;
  std::optional<DeviceIntegers> seed_;
};

}  // namespace cuembed::test

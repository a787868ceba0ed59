#include "support/backend.hpp"

#include "support/gpu.hpp"

#if CUEMBED_WITH_CUDA
#include "cuembed/cuda_errors.hpp"
#endif

namespace cuembed::test {
namespace {

/// Runs `call(device, matrix)` with the matrix in its own element type.
template <class F>
void run_typed(const Backend& backend, std::size_t scratch_bytes, const DeviceMatrix& matrix,
               const F& call) {
  detail::with_dtype(matrix.view().dtype, [&](auto type) {
    const auto typed = matrix.as<typename decltype(type)::type>();
    backend.run(scratch_bytes, [&](const auto& device) { call(device, typed); });
  });
}

template <class F>
void run_backward(const Backend& backend, const Dense& grad_output, const OwnedTransposed& owned,
                  const F& call) {
  const DeviceMatrix input(backend.where, grad_output);
  run_typed(backend, backward_scratch_bytes(input.view(), owned.t.nnz()), input, call);
}

}  // namespace

#if CUEMBED_WITH_CUDA
struct Backend::Gpu {
  // A blocking stream, so that the tests' plain copies are in order with it.
  Gpu() { detail::cuda::check(cudaStreamCreate(&stream), "to create a stream"); }
  ~Gpu() { cudaStreamDestroy(stream); }

  cudaStream_t stream = nullptr;
  CudaErrors errors;
};

Cuda Backend::cuda(Buffer scratch) const { return {gpu_->stream, scratch, gpu_->errors}; }

void Backend::wait() const { detail::cuda::check(cudaStreamSynchronize(gpu_->stream), "to run"); }

void Backend::throw_if_pending() const {
  if (gpu_) gpu_->errors.synchronize(gpu_->stream);
}
#else
struct Backend::Gpu {};

void Backend::throw_if_pending() const {}
#endif

Backend::Backend(Where place, int cpu_threads)
    : where(place),
      cpu_{cpu_threads},
      gpu_(place == Where::gpu ? std::make_shared<Gpu>() : nullptr) {}

TransposeSummary OwnedTransposed::summary() const {
  TransposeSummary result{};
  storage.read(&result, sizeof(result),
               reinterpret_cast<const char*>(t.summary()) - storage.data());
  return result;
}

Dense Backend::forward(const Dense& table, const Batch& batch, Mode mode, Format out,
                       Sums sums) const {
  const DeviceMatrix input(where, table);
  const DeviceBags bags(where, batch);
  const DeviceMatrix output(where, batch.output_rows(mode), table.width, out);
  run_typed(*this, forward_scratch_bytes(input.view(), bags.view, mode), input,
            [&](const auto& device, auto typed) {
              cuembed::forward(device, typed, bags.view, mode, output.view(), sums);
            });
  return output.read();
}

OwnedTransposed Backend::forward_and_transpose(const Dense& table, const Batch& batch, Mode mode,
                                               Format out) const {
  const DeviceMatrix input(where, table);
  const DeviceBags bags(where, batch);
  const DeviceMatrix output(where, batch.output_rows(mode), table.width, out);
  OwnedTransposed result{Memory::workspace(where, transposed_bytes(bags.view, mode, table.width))};
  run_typed(*this, forward_and_transpose_scratch_bytes(input.view(), bags.view, mode), input,
            [&](const auto& device, auto typed) {
              result.t = cuembed::forward_and_transpose(device, typed, bags.view, mode,
                                                        output.view(), result.storage.buffer());
            });
  result.storage.check_guards();
  result.output = output.read();
  return result;
}

OwnedTransposed Backend::transpose(const Batch& batch, std::int64_t num_rows, Mode mode) const {
  const DeviceBags bags(where, batch);
  OwnedTransposed result{Memory::workspace(where, transposed_bytes(bags.view, mode))};
  run(transpose_scratch_bytes(bags.view, mode), [&](const auto& device) {
    result.t = cuembed::transpose(device, bags.view, num_rows, mode, result.storage.buffer());
  });
  result.storage.check_guards();
  return result;
}

Coo Backend::to_coo(const OwnedTransposed& owned) const {
  const std::int64_t entries = owned.summary().entries;
  const DeviceIntegers rows(where, entries, true);
  const DeviceIntegers bag_ids(where, entries, false);
  const DeviceMatrix weights(where, entries, 1, {DType::float64});
  run(0, [&](const auto& device) {
    cuembed::to_coo(device, owned.t, rows.view(), bag_ids.view(), weights.floats());
  });
  return {rows.read(), bag_ids.read(), weights.read().values};
}

Dense Backend::backward(const Dense& grad_output, const OwnedTransposed& owned, Format out) const {
  const DeviceMatrix output(where, owned.t.num_rows(), grad_output.width, out);
  run_backward(*this, grad_output, owned, [&](const auto& device, auto typed) {
    cuembed::backward(device, typed, owned.t, output.view());
  });
  return output.read();
}

Dense Backend::backward_accumulate(const Dense& grad_output, const OwnedTransposed& owned,
                                   const Dense& start) const {
  const DeviceMatrix output(where, start);
  run_backward(*this, grad_output, owned, [&](const auto& device, auto typed) {
    cuembed::backward_accumulate(device, typed, owned.t, output.view());
  });
  return output.read();
}

Sparse Backend::backward_compressed(const Dense& grad_output, const OwnedTransposed& owned,
                                    std::int64_t capacity, Format out, bool int64) const {
  const DeviceIntegers rows(where, capacity, int64);
  const DeviceMatrix values(where, capacity, grad_output.width, out);
  const DeviceIntegers count(where, 1, int64);
  const DeviceIntegers faulty(where, 1, false);
  const CompressedGrad grad{rows.view(), values.view(), count.view(),
                            static_cast<std::int32_t*>(faulty.view().data)};
  run_backward(*this, grad_output, owned, [&](const auto& device, auto typed) {
    cuembed::backward_compressed(device, typed, owned.t, grad);
  });
  return {rows.read(), values.read(), count.read()[0], faulty.read()[0] != 0};
}

Dense Backend::weights_grad(const Dense& grad_output, const Dense& table, const Batch& batch,
                            Mode mode, DType out) const {
  const DeviceMatrix upstream(where, grad_output);
  const DeviceMatrix input(where, table);
  const DeviceBags bags(where, batch);
  const DeviceMatrix output(where, batch.nnz(), 1, {out});
  run_typed(*this, weights_grad_scratch_bytes(input.view(), bags.view, mode), input,
            [&](const auto& device, auto typed) {
              cuembed::weights_grad(device, upstream.view(), typed, bags.view, mode,
                                    output.floats());
            });
  return output.read();
}

void BackendTest::SetUp() {
  if (GetParam() == Where::gpu) skip_without_gpu();
  if (!IsSkipped() && !HasFatalFailure()) backend = Backend(GetParam());
}

std::ostream& operator<<(std::ostream& out, Where where) {
  return out << (where == Where::cpu ? "cpu" : "gpu");
}

}  // namespace cuembed::test

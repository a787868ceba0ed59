// An optimizer of your own, fused into backward on the GPU.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"
#include "device_memory.cuh"

/// Moves each weight by the rate, against the sign of its gradients' running mean.
struct Signum {
  static constexpr int state_size = 1;  // floats for each element
  float beta = 0.75F;

  template <class Real>
  CUEMBED_HD void operator()(Real& weight, Real grad, Real* state, cuembed::Step<Real> step) const {
    state[0] = beta * state[0] + (1 - beta) * grad;
    weight -= step.lr * ((state[0] > 0) - (state[0] < 0));
  }
};

int main() try {
  constexpr int num_rows = 1000, width = 64, batch = 6;
  const auto rows = upload(std::vector<float>(num_rows * width, 0));
  const auto indices = upload<int>({7, 3, 7, 7, 500, 7});
  const auto upstream = upload(std::vector<float>(batch * width, 1));
  const cuembed::Matrix<float> table{rows.get(), num_rows, width};
  const cuembed::Matrix<float> grad_output{upstream.get(), batch, width};
  const cuembed::FixedBags bags{indices.get(), batch, 1};
  const cuembed::Mode mode = cuembed::Mode::sum;

  const auto state = upload(std::vector<float>(cuembed::state_floats(Signum{}, table), 0));
  const auto lr = upload<double>({0.25});
  const auto steps = upload<std::int64_t>({0});
  const cuembed::Optimizer<Signum> optimizer{Signum{}, state.get(), lr.get(), steps.get()};

  const std::size_t scratch_bytes =
      std::max(cuembed::transpose_scratch_bytes(bags, mode),
               cuembed::step_scratch_bytes(table, grad_output, bags.nnz()));
  const std::size_t storage_bytes = cuembed::transposed_bytes(bags, mode);
  const auto scratch = allocate<char>(scratch_bytes);
  const auto storage = allocate<char>(storage_bytes);
  cuembed::CudaErrors errors;
  const cuembed::Cuda gpu{cudaStreamPerThread, {scratch.get(), scratch_bytes}, errors};

  const cuembed::Transposed t =
      cuembed::transpose(gpu, bags, num_rows, mode, {storage.get(), storage_bytes});
  for (int i = 0; i < 2; ++i) cuembed::step(gpu, optimizer, table, grad_output, t);
  errors.synchronize(gpu.stream);

  std::printf("after %d steps row 7 is %g with a mean of %g, row 8 is %g\n",
              static_cast<int>(download(steps.get())), download(table.row(7)),
              download(state.get() + 7 * width), download(table.row(8)));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

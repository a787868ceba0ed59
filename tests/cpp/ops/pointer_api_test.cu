// Uses only what a program written for NVIDIA's cuEmbed does. The data are small multiples of a
// half, so that every sum is exact.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "cuembed/include/embedding_lookup.cuh"
#include "cuembed/include/index_transforms.cuh"
#include "support/gpu.hpp"

namespace {

using cuembed::CombineMode;
using PointerApi = cuembed::test::GpuTest;
using std::vector;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

constexpr float poison = 99.25F;

/// Null if it is empty.
template <class T>
class OnGpu {
 public:
  template <class From>
  explicit OnGpu(const vector<From>& values) : size_(values.size()) {
    T* data = nullptr;
    if (size_ > 0) check(cudaMalloc(&data, size_ * sizeof(T)));
    data_.reset(data, cudaFree);
    assign(values);
  }
  /// Filled with a value that no result has.
  explicit OnGpu(std::size_t size) : OnGpu(vector<float>(size, poison)) {}

  template <class From>
  void assign(const vector<From>& values) {
    const vector<T> converted(values.begin(), values.end());
    check(cudaMemcpy(get(), converted.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
    check(cudaDeviceSynchronize());
  }

  template <class As = T>
  vector<As> read() const {
    vector<T> values(size_);
    check(cudaDeviceSynchronize());
    check(cudaMemcpy(values.data(), get(), size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return {values.begin(), values.end()};
  }

  T* get() const { return data_.get(); }

 private:
  std::size_t size_;
  std::shared_ptr<T> data_;
};

template <class T>
vector<T> draw(std::size_t count, int low, int high, T scale = 1) {
  static std::mt19937 random(1);
  vector<T> values(count);
  for (T& value : values) value = std::uniform_int_distribution<>(low, high)(random) * scale;
  return values;
}

template <class T>
vector<float> rounded_to(const vector<float>& values) {
  const vector<T> rounded(values.begin(), values.end());
  return {rounded.begin(), rounded.end()};
}

constexpr int table_rows = 300;

template <class T, class Out, class Index, class Offset, bool fp16_math = false>
void check_forward(int width, int batch, int hotness, CombineMode mode, bool weighted,
                   int longest_bag = 12) {
  SCOPED_TRACE(testing::Message() << "width " << width << ", batch " << batch << ", hotness "
                                  << hotness << ", mode " << static_cast<int>(mode));
  vector<int> offsets =
      hotness > 0 ? vector<int>(batch + 1, hotness) : draw<int>(batch + 1, 0, longest_bag);
  offsets[0] = hotness > 0 ? 0 : 5;
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  const auto table = draw<float>(table_rows * width, -2, 2);
  const auto indices = draw<int>(offsets.back(), 0, table_rows - 1);
  const auto weights = draw<float>(weighted ? indices.size() : 0, 0, 3, 0.5F);

  const bool is_concat = mode == CombineMode::kConcat;
  vector<float> expected((is_concat ? indices.size() : batch) * width);
  for (int bag = 0; bag < batch; ++bag) {
    float total = 0;
    for (int p = offsets[bag]; p < offsets[bag + 1]; ++p) {
      const float weight = weighted ? weights[p] : 1;
      total += weight;
      for (int c = 0; c < width; ++c) {
        expected[(is_concat ? p : bag) * width + c] += weight * table[indices[p] * width + c];
      }
    }
    if (mode != CombineMode::kMean || total == 0) continue;
    for (int c = 0; c < width; ++c) expected[bag * width + c] /= total;
  }

  const OnGpu<Out> out(expected.size());
  const OnGpu<T> params(table);
  const OnGpu<Index> ids(indices);
  const OnGpu<Offset> cuts(hotness > 0 ? vector<int>() : offsets);
  const OnGpu<cuembed::GetElemT<T>> scales(weights);
  cuembed::EmbeddingForward<T, Out, Index, Offset, fp16_math>(
      params.get(), width, ids.get(), cuts.get(), scales.get(), batch, hotness, mode, out.get());
  EXPECT_EQ(out.template read<float>(), rounded_to<Out>(expected));
}

TEST_F(PointerApi, ForwardPoolsEveryLayout) {
  for (const CombineMode mode : {CombineMode::kSum, CombineMode::kMean}) {
    for (const int hotness : {0, 1, 7}) {
      for (const bool weighted : {false, true}) {
        check_forward<float, float, int, int>(36, 700, hotness, mode, weighted);
        check_forward<float, float, std::int64_t, std::size_t>(3, 50, hotness, mode, weighted);
        check_forward<__nv_bfloat16, float, std::int64_t, int>(64, 50, hotness, mode, weighted);
        check_forward<__half, __half, int, int, true>(50, 700, hotness, mode, weighted);
      }
    }
  }
  check_forward<float, float, int, int>(8, 3, 0, CombineMode::kSum, true, 200'000);
  check_forward<float, float, int, int>(8, 3, 50'000, CombineMode::kSum, false);
  check_forward<float, float, int, int>(8, 0, 4, CombineMode::kSum, false);
}

TEST_F(PointerApi, ForwardConcatenates) {
  check_forward<float, float, int, int>(128, 33, 5, CombineMode::kConcat, false);
  check_forward<__nv_bfloat16, float, int, int>(6, 33, 5, CombineMode::kConcat, false);
}

TEST_F(PointerApi, ExtractsRowIds) {
  const OnGpu<int> six(6);
  cuembed::ExtractRowIdsFromFixed<int>(2, 3, six.get());
  EXPECT_EQ(six.read(), (vector<int>{0, 0, 0, 1, 1, 1}));
  cuembed::ExtractRowIdsForConcat<int>(6, six.get());
  EXPECT_EQ(six.read(), (vector<int>{0, 1, 2, 3, 4, 5}));

  for (const int longest_bag : {1, 40, 3000}) {
    auto offsets = draw<int>(1001, 0, longest_bag);
    offsets[0] = 3;
    std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
    const OnGpu<std::int64_t> ids(offsets.back() + 2);
    auto expected = ids.read();
    for (int bag = 0; bag < 1000; ++bag) {
      std::fill(expected.begin() + offsets[bag], expected.begin() + offsets[bag + 1], bag);
    }
    const OnGpu<int> cuts(offsets);
    cuembed::ExtractRowIdsFromCSR<std::int64_t, int>(cuts.get(), 1000, ids.get());
    EXPECT_EQ(ids.read(), expected) << "bags of up to " << longest_bag;
  }
}

/// The arrays that lead from a batch's entries to its backward.
template <class Index, class Weight>
struct Transposer {
  Transposer(const vector<Index>& all_bags, const vector<Index>& all_indices,
             const vector<float>& all_weights)
      : nnz(static_cast<int>(all_indices.size())),
        bags(all_bags),
        indices(all_indices),
        weights(all_weights),
        sorted_weights(all_weights.size()) {}

  std::size_t work_bytes() {
    std::size_t sort_bytes = 0;
    std::size_t number_bytes = 0;
    run(nullptr, &sort_bytes, &number_bytes, nullptr);
    return std::max(sort_bytes, number_bytes);
  }

  void run(char* buffer, std::size_t* sort_bytes, std::size_t* number_bytes, cudaStream_t stream) {
    cuembed::Transpose<Index, Weight>(bags.get(), indices.get(), weights.get(), nnz,
                                      sorted_indices.get(), sorted_bags.get(), sorted_weights.get(),
                                      buffer, sort_bytes, stream);
    cuembed::ComputeCompressedGradIndices<Index>(sorted_indices.get(), nnz, slots.get(), buffer,
                                                 number_bytes, stream);
  }

  void run(cudaStream_t stream = nullptr) { run(work.get(), &bytes, &bytes, stream); }

  int nnz;
  OnGpu<Index> bags, indices;
  OnGpu<Weight> weights, sorted_weights;
  OnGpu<Index> sorted_indices = OnGpu<Index>(nnz);
  OnGpu<Index> sorted_bags = OnGpu<Index>(nnz);
  OnGpu<Index> slots = OnGpu<Index>(nnz);
  std::size_t bytes = work_bytes();
  OnGpu<char> work = OnGpu<char>(bytes);
};

template <class Index>
void check_transpose(const vector<Index>& indices, bool weighted, Index bag_scale = 1) {
  SCOPED_TRACE(testing::Message() << indices.size() << " indices of " << sizeof(Index)
                                  << " bytes, weighted " << weighted);
  const auto bags = draw<Index>(indices.size(), 0, 1 << 20, bag_scale);
  const auto weights = draw<float>(weighted ? indices.size() : 0, 0, 1000);
  vector<int> order(indices.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return indices[a] < indices[b]; });
  const auto in_order = [&](auto values) {
    const auto given = values;
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = given[order[i]];
    return values;
  };
  const vector<Index> sorted = in_order(indices);
  vector<Index> slots(indices.size());
  for (std::size_t i = 1; i < slots.size(); ++i)
    slots[i] = slots[i - 1] + (sorted[i] != sorted[i - 1]);

  Transposer<Index, float> transposer(bags, indices, weights);
  transposer.run();
  EXPECT_EQ(transposer.sorted_indices.read(), sorted);
  EXPECT_EQ(transposer.sorted_bags.read(), in_order(bags));
  EXPECT_EQ(transposer.sorted_weights.read(), in_order(weights));
  EXPECT_EQ(transposer.slots.read(), slots);
}

TEST_F(PointerApi, TransposeIsAStableSort) {
  for (const bool weighted : {false, true}) {
    for (const int count : {0, 1, 257, 4097, 70'001}) {
      for (const int highest : {0, 200, 60'000, INT32_MAX}) {
        check_transpose(draw<int>(count, 0, highest), weighted);
        check_transpose(draw<std::int64_t>(count, 0, highest), weighted);
      }
    }
  }
  check_transpose(draw<int>(2'400'000, 0, 900'000), false);
}

TEST_F(PointerApi, TransposeOrdersAnyIntegers) {
  constexpr std::int64_t large = 3'000'000'019;
  check_transpose(draw<int>(30'000, -500, 500), false);
  check_transpose(draw<int>(30'000, -500, -1), true);
  check_transpose(draw<std::uint32_t>(30'000, 0, 4000, 1'000'000), false);
  for (const int count : {1000, 30'000, 100'000, 2'400'000}) {
    check_transpose(draw<std::int64_t>(count, -9000, 9000, large), true);
    check_transpose(draw<std::int64_t>(count, 0, 9000, large), false);
  }
  check_transpose(draw<std::int64_t>(30'000, -9000, -1), false);
  check_transpose(draw<std::int64_t>(30'000, 0, 9000), false, large);
}

template <class T, class Index>
void check_backward(int width, int nnz, bool weighted, bool compressed, bool skip_init) {
  SCOPED_TRACE(testing::Message() << "width " << width << ", nnz " << nnz << ", compressed "
                                  << compressed << ", skip_grad_init " << skip_init);
  constexpr int batch = 90;
  const auto bags = draw<Index>(nnz, 0, batch - 1);
  const auto indices = draw<Index>(nnz, 1, table_rows / 3 - 1, 3);
  const auto weights = draw<float>(weighted ? nnz : 0, 1, 3, 0.5F);
  const auto grad_y = draw<float>(batch * width, -2, 2);
  vector<Index> named = indices;
  std::sort(named.begin(), named.end());
  named.erase(std::unique(named.begin(), named.end()), named.end());
  const auto row_of = [&](Index index) {
    return compressed ? std::lower_bound(named.begin(), named.end(), index) - named.begin() : index;
  };
  const int rows = compressed ? static_cast<int>(named.size()) + 2 : table_rows;
  vector<float> expected(rows * width, skip_init ? poison : 0);
  for (const Index index : named) std::fill_n(&expected[row_of(index) * width], width, 0);
  for (int p = 0; p < nnz; ++p) {
    float* const row = &expected[row_of(indices[p]) * width];
    for (int c = 0; c < width; ++c)
      row[c] += (weighted ? weights[p] : 1) * grad_y[bags[p] * width + c];
  }

  Transposer<Index, T> t(bags, indices, weights);
  t.run();
  const OnGpu<T> given(grad_y);
  const OnGpu<T> grad(expected.size());
  const OnGpu<Index> inverse(compressed ? named.size() : 0);
  cuembed::EmbeddingBackward<T, Index>(given.get(), width, rows, nnz, t.sorted_indices.get(),
                                       t.sorted_bags.get(), compressed ? t.slots.get() : nullptr,
                                       t.sorted_weights.get(), skip_init, grad.get(),
                                       inverse.get());
  EXPECT_EQ(grad.template read<float>(), rounded_to<T>(expected));
  EXPECT_EQ(inverse.read(), compressed ? named : vector<Index>());
}

TEST_F(PointerApi, BackwardIsFullOrCompressed) {
  for (const bool compressed : {false, true}) {
    for (const bool skip_init : {false, true}) {
      for (const int nnz : {0, 60, 40'000}) {
        check_backward<float, int>(132, nnz, false, compressed, skip_init);
        check_backward<float, std::int64_t>(5, nnz, true, compressed, skip_init);
        check_backward<__nv_bfloat16, int>(32, nnz, true, compressed, skip_init);
      }
    }
  }
}

TEST_F(PointerApi, BackwardTakesGroupsInAnyOrder) {
  const OnGpu<float> grad_y(vector<float>{1, 10});
  const OnGpu<int> indices(vector<int>{2, 2, 0, 1, 1});
  const OnGpu<int> bags(vector<int>{0, 1, 1, 0, 0});
  const OnGpu<float> grad(4);
  cuembed::EmbeddingBackward<float, int>(grad_y.get(), 1, 4, 5, indices.get(), bags.get(), nullptr,
                                         nullptr, false, grad.get(), nullptr);
  EXPECT_EQ(grad.read(), (vector<float>{10, 2, 11, 0}));
}

TEST_F(PointerApi, AStepReplaysInAGraph) {
  constexpr int width = 8;
  for (const int batch : {25, 12'500}) {
    const int nnz = 4 * batch;
    vector<int> offsets(batch + 1);
    for (int bag = 0; bag <= batch; ++bag) offsets[bag] = 4 * bag;
    const OnGpu<int> cuts(offsets);
    const OnGpu<float> table(draw<float>(table_rows * width, -2, 2));
    OnGpu<float> out(batch * width);
    OnGpu<float> grad(table_rows * width);
    Transposer<int, float> t(vector<int>(nnz), vector<int>(nnz), {});
    const auto step = [&](cudaStream_t stream) {
      cuembed::EmbeddingForward<float, float, int, int, false>(
          table.get(), width, t.indices.get(), cuts.get(), nullptr, batch, 0, CombineMode::kSum,
          out.get(), stream);
      cuembed::ExtractRowIdsFromCSR<int, int>(cuts.get(), batch, t.bags.get(), stream);
      t.run(stream);
      cuembed::EmbeddingBackward<float, int>(out.get(), width, table_rows, nnz,
                                             t.sorted_indices.get(), t.sorted_bags.get(), nullptr,
                                             nullptr, false, grad.get(), nullptr, stream);
    };
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamCreate(&stream));
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    step(stream);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    for (const int highest : {9, table_rows - 1}) {
      t.indices.assign(draw<int>(nnz, 0, highest));
      check(cudaGraphLaunch(replay, stream));
      const vector<float> replayed = grad.read();
      grad.assign(vector<float>(replayed.size(), poison));
      step(stream);
      EXPECT_EQ(replayed, grad.read());
    }
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
    check(cudaStreamDestroy(stream));
  }
}

// These throw before they touch the GPU, so they need none.

TEST(PointerApiArguments, ForwardRefusesWhatHasNoMeaning) {
  float number = 0;
  const int integer = 0;
  const auto forward = [&](int width, const int* offsets, const float* weights, int batch,
                           int hotness, CombineMode mode) {
    cuembed::EmbeddingForward<float, float, int, int, false>(
        &number, width, &integer, offsets, weights, batch, hotness, mode, &number);
  };
  using Refusal = std::invalid_argument;
  EXPECT_THROW(forward(4, &integer, nullptr, 1, 2, CombineMode::kSum), Refusal);
  EXPECT_THROW(forward(4, nullptr, nullptr, 1, 0, CombineMode::kSum), Refusal);
  EXPECT_THROW(forward(4, &integer, nullptr, 1, 0, CombineMode::kConcat), Refusal);
  EXPECT_THROW(forward(4, nullptr, &number, 1, 2, CombineMode::kConcat), Refusal);
  EXPECT_THROW(forward(0, nullptr, nullptr, 1, 2, CombineMode::kSum), Refusal);
  EXPECT_THROW(forward(4, nullptr, nullptr, -1, 2, CombineMode::kSum), Refusal);
  EXPECT_THROW(forward(4, nullptr, nullptr, 1 << 20, 1 << 11, CombineMode::kSum), Refusal);
}

TEST(PointerApiArguments, TransposeSizesAndChecksItsWork) {
  const auto transpose = [](int nnz, char* work, std::size_t* bytes) {
    cuembed::Transpose<int, float>(nullptr, nullptr, nullptr, nnz, nullptr, nullptr, nullptr, work,
                                   bytes);
  };
  std::size_t bytes = 0;
  transpose(INT32_MAX, nullptr, &bytes);
  EXPECT_GT(bytes, std::size_t{INT32_MAX} * 8);
  transpose(0, nullptr, &bytes);
  vector<char> work(bytes);
  EXPECT_NO_THROW(transpose(0, work.data(), &bytes));
  --bytes;
  EXPECT_THROW(transpose(0, work.data(), &bytes), std::invalid_argument);
  EXPECT_THROW(transpose(-1, nullptr, &bytes), std::invalid_argument);
}

}  // namespace

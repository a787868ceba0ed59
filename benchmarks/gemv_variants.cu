// The float16 GEMV under a plan of the caller's choice, as a shared library for
// group_jagged_gemv.py.
#include <exception>
#include <string>

#include "cuembed/detail/cuda/score/gemv.cuh"

namespace {

using namespace cuembed;
using namespace cuembed::detail;
using namespace cuembed::detail::cuda;

constexpr int columns = 16 / sizeof(float16);
using Source = StreamedRows<float16>;

void run(Matrix<const float16> matrix, const float16* vector, float16* out, int warp_results,
         bool staged, cudaStream_t stream) {
  require(access_width(matrix) >= columns, Operation::gemv, "the variants need aligned rows");
  CudaContext context(stream, {}, {{}, Operation::gemv});
  GemvPlan plan = plan_score_rows(GemvTuning(context.tuning.multiprocessors),
                                  product_shape(matrix, false), columns);
  plan.lane_bits = lane_bits_for(warp_lanes / warp_results);
  plan.load_pattern =
      columns << plan.lane_bits >= matrix.width ? LoadPattern::single : LoadPattern::along_row;
  plan.tiles = ceil_div<std::int64_t>(matrix.rows, plan.groups());
  plan.staged = staged;
  const auto pick =
      staged ? pick_rows_kernel<columns, true, Source> : pick_rows_kernel<columns, false, Source>;
  launch_gemv(context, pick(plan.load_pattern), plan, Source{{matrix}}, vector, out);
}

}  // namespace

/// Queues one product, which must be too short to split. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* run_variant(
    const float16* matrix, const float16* vector, float16* out, cudaStream_t stream, int rows,
    int length, int warp_results, int staged) {
  static std::string message;
  try {
    run({matrix, rows, length}, vector, out, warp_results, staged != 0, stream);
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
  return nullptr;
}

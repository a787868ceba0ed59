// The numbers that shape top-k. They were chosen on an H100.
#pragma once

#include <cstdint>

namespace cuembed::detail::cuda {

/// The most results that one block selects and sorts. A larger k takes several rounds.
inline constexpr int top_k_round = 4096;
inline constexpr int score_most_threads = 256;
inline constexpr int score_most_stages = 4;
inline constexpr int select_threads = 1024;

/// How a scoring block streams rows through shared memory. A GPU with less of that gets less.
struct ScorePipeline {
  int warps;
  /// The bytes of a row in one stage.
  int chunk_bytes;
  int stages;
};

struct TopKTuning {
  /// Deeper pipelines were slower, by up to 10%, and so were chunks of 128 bytes.
  ScorePipeline scoring{8, 256, 2};
  /// One query against short quantized rows, whose decoding needs more resident warps. It gains 4%
  /// at 128 bytes, and loses from 256 on.
  ScorePipeline decoding{8, 64, 2};
  int decoding_row_bytes = 128;
  ScorePipeline rescoring{1, 256, 4};
  /// Up to this many queries, a warp reads 32 adjacent rows, which memory prefers. With more it
  /// reads 4 runs of 8, which spares each query the shuffles that find a group's best.
  int long_run_queries = 4;

  /// The range of the binary logarithm of a group's rows.
  int least_group_bits = 0;
  int most_group_bits = 8;

  // The model by which the plan is chosen: what is done in a microsecond.
  double memory_bytes = 3e6;
  double gathered_bytes = 2.8e6;
  double written_key_bytes = 1.1e6;
  /// What one warp and one block read of rows, and one block of keys.
  double warp_row_bytes = 6e3;
  double block_row_bytes = 5e4;
  double block_key_bytes = 5.5e4;
  double tensor_products = 2.3e8;
  double plain_products = 2.1e7;
  /// The microseconds of a short kernel.
  double launch_time = 3;
  int resident_blocks = 132;
};

}  // namespace cuembed::detail::cuda

// The command line.
#pragma once

#include <gflags/gflags_declare.h>

DECLARE_int64(num_categories);
DECLARE_int64(embed_width);
DECLARE_int64(batch_size);
DECLARE_int64(hotness);
DECLARE_int64(iterations);
DECLARE_double(alpha);
DECLARE_bool(use_int64_indices);
DECLARE_bool(check_result);
DECLARE_bool(half_embedding_type);
DECLARE_bool(csr_input);
DECLARE_bool(weighted_sum);
DECLARE_bool(fp16_math);
DECLARE_bool(forward_only);
DECLARE_bool(enable_csv);
DECLARE_bool(compressed_grad);
DECLARE_bool(skip_grad_init);
DECLARE_bool(enable_stderr);
DECLARE_bool(clear_caches);
DECLARE_string(device);

/// Sets the flags. Throws `std::invalid_argument` for a value that cannot be run.
void parse_flags(int argc, char** argv);

#include "flags.hpp"

#include <gflags/gflags.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

DEFINE_int64(num_categories, 1048576, "The rows of the table");
DEFINE_int64(embed_width, 128, "The elements of a row");
DEFINE_int64(batch_size, 1024, "The bags of a batch");
DEFINE_int64(hotness, 1, "The indices of a bag; with --csr_input, the most");
DEFINE_int64(iterations, 1, "The timed runs of each stage, after one to warm up");
DEFINE_double(alpha, 0, "The exponent of the indices' power law; 0 is uniform");
DEFINE_bool(use_int64_indices, false, "int64 indices instead of int32");
DEFINE_bool(check_result, false, "Compare each stage with a float64 reference before timing it");
DEFINE_bool(half_embedding_type, false, "float16 instead of float32");
DEFINE_bool(csr_input, false, "CSR bags, with lengths uniform from 0 to the hotness");
DEFINE_bool(weighted_sum, false, "A weight for each index");
DEFINE_bool(fp16_math, false, "The forward of a float16 table adds up in float16");
DEFINE_bool(forward_only, false, "Leave out transpose and backward");
DEFINE_bool(enable_csv, false, "Append the results to manual_benchmark_out.csv");
DEFINE_bool(compressed_grad, true, "A gradient of the named rows only, instead of the whole table");
DEFINE_bool(skip_grad_init, true, "Do not zero the other rows of a full gradient");
DEFINE_bool(enable_stderr, true, "Print the results to standard error");
DEFINE_bool(clear_caches, true, "Read 256 MB before each timed run");
DEFINE_string(device, "auto", "cuda, cpu, or auto for the GPU if there is one");

namespace {

bool is_boolean_flag(const std::string& word) {
  gflags::CommandLineFlagInfo flag;
  return word.rfind("--", 0) == 0 && gflags::GetCommandLineFlagInfo(word.c_str() + 2, &flag) &&
         flag.type == "bool";
}

/// gflags would read `--flag false` as true and a stray word, so it gets `--flag=false`.
std::vector<std::string> join_boolean_values(int argc, char** argv) {
  std::vector<std::string> words{argv[0]};
  for (int i = 1; i < argc; ++i) {
    if (argv[i][0] != '-' && is_boolean_flag(words.back())) {
      words.back().append("=").append(argv[i]);
    } else {
      words.emplace_back(argv[i]);
    }
  }
  return words;
}

void require(bool holds, const std::string& name, const std::string& expected) {
  if (holds) return;
  const std::string value = gflags::GetCommandLineFlagInfoOrDie(name.c_str()).current_value;
  throw std::invalid_argument("--" + name + " is " + value + ", expected " + expected);
}

void require_count(const std::string& name, std::int64_t value, std::int64_t most,
                   const std::string& reason = {}) {
  require(value >= 1 && value <= most, name, "1 to " + std::to_string(most) + reason);
}

void check_values() {
  if (FLAGS_use_int64_indices) {
    require_count("num_categories", FLAGS_num_categories, UINT32_MAX - 1);
  } else {
    require_count("num_categories", FLAGS_num_categories, INT32_MAX, " with int32 indices");
  }
  require_count("embed_width", FLAGS_embed_width, 1 << 24);
  require_count("batch_size", FLAGS_batch_size, INT32_MAX - 1);
  require_count("hotness", FLAGS_hotness, INT32_MAX / FLAGS_batch_size, " at this batch size");
  require_count("iterations", FLAGS_iterations, INT32_MAX);
  require(std::isfinite(FLAGS_alpha) && FLAGS_alpha >= 0, "alpha", "a number from 0 up");
  require(FLAGS_device == "auto" || FLAGS_device == "cuda" || FLAGS_device == "cpu", "device",
          "auto, cuda or cpu");
}

}  // namespace

void parse_flags(int argc, char** argv) {
  std::vector<std::string> words = join_boolean_values(argc, argv);
  std::vector<char*> pointers;
  pointers.reserve(words.size());
  for (std::string& word : words) pointers.push_back(word.data());
  int count = static_cast<int>(pointers.size());
  char** left = pointers.data();

  gflags::SetUsageMessage("times forward, transpose and backward on random input");
  gflags::ParseCommandLineNonHelpFlags(&count, &left, true);
  if (gflags::GetCommandLineFlagInfoOrDie("help").current_value == "true") {
    gflags::ShowUsageWithFlagsRestrict(argv[0], __FILE__);  // without gflags' own
    std::exit(EXIT_SUCCESS);                                // NOLINT(concurrency-mt-unsafe)
  }
  gflags::HandleCommandLineHelpFlags();
  if (count > 1) throw std::invalid_argument("'" + std::string(left[1]) + "' is not a flag");
  check_values();
}

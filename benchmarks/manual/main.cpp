// manual_benchmark: times forward, transpose and backward on one shape. See ../README.md.
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>

#include "flags.hpp"
#include "machines.hpp"
#include "stages.hpp"

namespace {

template <class Machine, class T>
void run_with_elements(Machine& machine) {
  if (FLAGS_use_int64_indices) return Stages<Machine, T, std::int64_t>(machine).run();
  Stages<Machine, T, std::int32_t>(machine).run();
}

template <class Machine>
void run_on() {
  Machine machine;
  if (FLAGS_half_embedding_type) return run_with_elements<Machine, cuembed::float16>(machine);
  run_with_elements<Machine, float>(machine);
}

void run() {
  if (FLAGS_device != "cpu") {
#if CUEMBED_WITH_CUDA
    const std::string obstacle = GpuMachine::obstacle();
    if (obstacle.empty()) return run_on<GpuMachine>();
#else
    const std::string obstacle = "this build has no CUDA back end";
#endif
    const std::string no_gpu = "no GPU can be used (" + obstacle + ")";
    if (FLAGS_device == "cuda") throw std::runtime_error(no_gpu);
    // Whatever --enable_stderr says, since nothing in the CSV file shows it.
    std::cerr << "manual_benchmark: " << no_gpu << ", so these are the CPU's times\n";
  }
  run_on<CpuMachine>();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    parse_flags(argc, argv);
    run();
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "manual_benchmark: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

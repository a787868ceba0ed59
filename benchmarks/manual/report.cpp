#include "report.hpp"

#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>

#include "flags.hpp"

namespace {

template <class... Cells>
void append_to_csv(const Cells&... cells) {
  const std::string path = "manual_benchmark_out.csv";
  std::ofstream file(path, std::ios::app | std::ios::ate);
  if (file.tellp() == 0) {
    file << "num_categories,batch_size,hotness,alpha,embed_width,combine_mode,is_csr,is_weighted,"
            "compressed_grad,skip_grad_init,name,iterations,elapsed_time_ms,avg_time_ms,"
            "algo_bw_l2,algo_bw_dram\n";
  }
  const char* separator = "";
  ((file << separator << cells, separator = ","), ...);
  if (!(file << '\n' << std::flush)) throw std::runtime_error("cannot append to " + path);
}

}  // namespace

void say(const std::string& line) {
  if (FLAGS_enable_stderr) std::cerr << line << '\n';
}

void report(const std::string& stage, double elapsed_ms, Traffic traffic) {
  const double average_ms = elapsed_ms / static_cast<double>(FLAGS_iterations);
  const double l2_rate = traffic.l2 / average_ms / 1e6;
  const double dram_rate = traffic.dram / average_ms / 1e6;

  std::ostringstream line;
  line << std::left << std::setw(10) << stage << std::right << std::fixed << std::setprecision(4)
       << std::setw(10) << average_ms << " ms" << std::setprecision(1) << std::setw(10) << l2_rate
       << " GB/s gathered" << std::setw(10) << dram_rate << " GB/s distinct"
       << (FLAGS_check_result ? "   result checked" : "");
  say(line.str());
  if (FLAGS_enable_csv) {
    append_to_csv(FLAGS_num_categories, FLAGS_batch_size, FLAGS_hotness, FLAGS_alpha,
                  FLAGS_embed_width, "kSum", FLAGS_csr_input, FLAGS_weighted_sum,
                  FLAGS_compressed_grad, FLAGS_skip_grad_init, stage, FLAGS_iterations, elapsed_ms,
                  average_ms, l2_rate, dram_rate);
  }
}

// The host's checks of a group index select or add. A group may have hundreds of members, so
// overlaps are found by sorting, and not by testing all pairs.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "cuembed/detail/base/checks.hpp"

namespace cuembed::detail {

class GroupChecks {
 public:
  GroupChecks(Operation operation, bool on_gpu) : operation_(operation), on_gpu_(on_gpu) {}

  /// For each member, call `indices`, `input` and `output`, in this order.
  void indices(InIntegers indices, std::int64_t count) {
    ++member_;
    require(count >= 0 && count <= INT32_MAX - nnz_, operation_,
            "a call takes 0 to 2^31 - 1 indices, but member ", member_, " adds ", count, " to ",
            nnz_);
    require(indices || count == 0, operation_, "indices of member ", member_, " is null");
    nnz_ += count;
    inputs_.push_back(region("indices", indices, count));
  }

  void input(const char* name, InMatrix input) {
    check_table(operation_, own(name).c_str(), input, on_gpu_);
    inputs_.push_back(region(name, input));
  }

  void output(const char* name, OutMatrix output, std::int64_t width) {
    const std::string subject = own(name);
    require(output.width == width, operation_, subject, " is ", output.rows, " x ", output.width,
            ", expected ", output.rows, " x ", width);
    check_table(operation_, subject.c_str(), output, on_gpu_);
    check_rows_apart(operation_, subject.c_str(), output.rows, width, output.stride);
    if (output.rows > 0) outputs_.push_back(region(name, output));
  }

  /// Checks that no output overlaps another one, or any member's input.
  void finish() {
    std::sort(outputs_.begin(), outputs_.end(),
              [](const Region& a, const Region& b) { return a.first < b.first; });
    std::vector<std::intptr_t> furthest_ends;
    const auto check_before = [&](std::size_t count, const Region& other, const char* whose) {
      for (std::size_t i = count; i > 0 && furthest_ends[i - 1] > other.first; --i) {
        require(!overlap(outputs_[i - 1], other), operation_, "one member's ", outputs_[i - 1].name,
                " overlaps ", whose, other.name, " in memory");
      }
    };
    for (const Region& output : outputs_) {
      const std::size_t count = furthest_ends.size();
      check_before(count, output, "another's ");
      furthest_ends.push_back(count == 0 ? output.end()
                                         : std::max(furthest_ends.back(), output.end()));
    }
    for (const Region& input : inputs_) {
      const auto past =
          std::partition_point(outputs_.begin(), outputs_.end(),
                               [&](const Region& output) { return output.first < input.end(); });
      check_before(past - outputs_.begin(), input, "its own or another's ");
    }
  }

 private:
  std::string own(const char* name) const {
    return name + (" of member " + std::to_string(member_));
  }

  Operation operation_;
  bool on_gpu_;
  int member_ = -1;
  std::int64_t nnz_ = 0;
  std::vector<Region> inputs_;
  std::vector<Region> outputs_;
};

}  // namespace cuembed::detail

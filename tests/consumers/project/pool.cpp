#include <cuembed/cuembed.hpp>

float pool(const float* rows, const cuembed::Bags& bags) {
  float sum = 0;
  cuembed::forward(cuembed::Cpu{}, cuembed::Matrix<const float>{rows, 3, 1}, bags,
                   cuembed::Mode::sum, cuembed::Matrix<float>{&sum, 1, 1});
  return sum;
}

#include <cuembed/cuembed.hpp>

float pool(const float* rows, const cuembed::Bags& bags);

int main() {
  const float rows[] = {1, 20, 300};
  const int indices[] = {2, 0};
  return pool(rows, cuembed::FixedBags{indices, 1, 2}) == 301 ? 0 : 1;
}

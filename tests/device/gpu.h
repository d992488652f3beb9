// The first GPU of either vendor, and tensors in its memory.
#pragma once

#include <gtest/gtest.h>

#include <string_view>
#include <vector>

#include "runtime/device.h"

namespace tile::testing {

// Elements in the GPU's memory, which the host sees as doubles.
class Tensor {
 public:
  Tensor(Scalar scalar, const std::vector<double>& values);
  ~Tensor();
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  // Floats from -1 to 1, and integers from -100 to 100.
  static Tensor random(Scalar scalar, int64_t count);
  // Not numbers, so that a store that is missing shows.
  static Tensor unwritten(Scalar scalar, int64_t count);

  void* address() const { return address_; }
  // Waits for the kernels that are queued.
  std::vector<double> values() const;

 private:
  Scalar scalar_;
  size_t count_;
  void* address_ = nullptr;
};

// Skips its test if there is no GPU.
class OnGpu : public ::testing::Test {
 protected:
  void SetUp() override;

  static Device& device();
  static void run(const Program& program, const std::vector<int64_t>& scalars, const std::vector<void*>& tensors);
  static void run(std::string_view text, const std::vector<void*>& tensors);
};

// Each within `absolute` plus `relative` times the expected size. Infinities and NaNs must match.
void expect_close(const std::vector<double>& actual, const std::vector<double>& expected, double relative = 0,
                  double absolute = 0);

// The largest relative error of rounding to the type.
double roundoff(Scalar scalar);

}  // namespace tile::testing

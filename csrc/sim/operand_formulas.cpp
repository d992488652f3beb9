#include "sim/operand_formulas.h"

namespace tile::sim {
namespace {

// NVIDIA's lanes come in eight groups of four.
int group(int lane) { return lane / 4; }
int member(int lane) { return lane % 4; }

Position m16n8k16_b(int lane, int i) { return {2 * member(lane) + i % 2 + 8 * (i / 2), group(lane)}; }

Position m8n8k4_a(int lane, int /*i*/) { return {group(lane), member(lane)}; }
Position m8n8k4_b(int lane, int /*i*/) { return {member(lane), group(lane)}; }
Position m8n8k4_c(int lane, int i) { return {group(lane), 2 * member(lane) + i}; }

template <int K>
Position mfma_a(int lane, int i) {
  return {lane % 16, K / 4 * (lane / 16) + i};
}
template <int K>
Position mfma_b(int lane, int i) {
  return {K / 4 * (lane / 16) + i, lane % 16};
}
Position mfma_c(int lane, int i) { return {4 * (lane / 16) + i, lane % 16}; }
Position mfma_f64_c(int lane, int i) { return {4 * i + lane / 16, lane % 16}; }

}  // namespace

Position warpgroup_c(int lane, int index) {
  return {group(lane) + 8 * (index / 2 % 2), 8 * (index / 4) + 2 * member(lane) + index % 2};
}

Position warpgroup_a(int lane, int index) {
  const int word = index / 2;
  return {group(lane) + 8 * (word % 2), 2 * (member(lane) + 4 * (word / 2)) + index % 2};
}

std::optional<MmaFormulas> mma_formulas(Vendor vendor, Scalar operand, int m, int n, int k) {
  const bool is_half = operand == Scalar::F16 || operand == Scalar::BF16;
  if (vendor == Vendor::Nvidia && is_half && m == 16 && n == 8 && k == 16) {
    return MmaFormulas{Scalar::F32, warpgroup_a, m16n8k16_b, warpgroup_c};
  }
  if (vendor == Vendor::Nvidia && operand == Scalar::F64 && m == 8 && n == 8 && k == 4) {
    return MmaFormulas{Scalar::F64, m8n8k4_a, m8n8k4_b, m8n8k4_c};
  }
  if (vendor == Vendor::Amd && m == 16 && n == 16) {
    if (is_half && k == 16) return MmaFormulas{Scalar::F32, mfma_a<16>, mfma_b<16>, mfma_c};
    if (operand == Scalar::F32 && k == 4) return MmaFormulas{Scalar::F32, mfma_a<4>, mfma_b<4>, mfma_c};
    if (operand == Scalar::F64 && k == 4) return MmaFormulas{Scalar::F64, mfma_a<4>, mfma_b<4>, mfma_f64_c};
  }
  return std::nullopt;
}

}  // namespace tile::sim

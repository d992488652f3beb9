#include "sim/operand_formulas.h"

namespace tile::sim {
namespace {

// NVIDIA's lanes come in eight groups of four.
int group(int lane) { return lane / 4; }
int member(int lane) { return lane % 4; }

Position m16n8k8_a(int lane, int i) { return {group(lane) + 8 * (i % 2), member(lane) + 4 * (i / 2)}; }
Position m16n8k8_b(int lane, int i) { return {member(lane) + 4 * i, group(lane)}; }

Position m16n8k32_a(int lane, int i) {
  return {group(lane) + 8 * (i / 4 % 2), 4 * member(lane) + i % 4 + 16 * (i / 8)};
}
Position m16n8k32_b(int lane, int i) { return {4 * member(lane) + i % 4 + 16 * (i / 4), group(lane)}; }

Position m16n8k16_a(int lane, int i) { return {group(lane) + 8 * (i / 2 % 2), 2 * member(lane) + i % 2 + 8 * (i / 4)}; }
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

OperandFormula warpgroup_a(Scalar operand) {
  return byte_size(operand) == 1 ? m16n8k32_a : byte_size(operand) == 2 ? m16n8k16_a : m16n8k8_a;
}

bool nvidia_multiplies(Scalar operand, Scalar accumulator) {
  switch (operand) {
    case Scalar::I8:
    case Scalar::U8: return accumulator == Scalar::I32;
    case Scalar::F16: return accumulator == Scalar::F16 || accumulator == Scalar::F32;
    case Scalar::E4M3:
    case Scalar::E5M2:
    case Scalar::BF16:
    case Scalar::F32: return accumulator == Scalar::F32;
    default: return false;
  }
}

std::optional<MmaFormulas> mma_formulas(Vendor vendor, Scalar operand, Scalar accumulator, int m, int n, int k) {
  const bool is_double = operand == Scalar::F64 && accumulator == Scalar::F64 && k == 4;
  if (vendor == Vendor::Nvidia && n == 8) {
    if (m == 8 && is_double) return MmaFormulas{m8n8k4_a, m8n8k4_b, m8n8k4_c};
    if (m != 16 || k * byte_size(operand) != 32 || !nvidia_multiplies(operand, accumulator)) return std::nullopt;
    return MmaFormulas{warpgroup_a(operand), k == 32 ? m16n8k32_b : k == 16 ? m16n8k16_b : m16n8k8_b, warpgroup_c};
  }
  if (vendor != Vendor::Amd || m != 16 || n != 16) return std::nullopt;
  if (is_double) return MmaFormulas{mfma_a<4>, mfma_b<4>, mfma_f64_c};
  if (accumulator != (operand == Scalar::I8 ? Scalar::I32 : Scalar::F32)) return std::nullopt;
  const bool is_half = operand == Scalar::F16 || operand == Scalar::BF16;
  if (k == 4 && operand == Scalar::F32) return MmaFormulas{mfma_a<4>, mfma_b<4>, mfma_c};
  if (k == 16 && (is_half || operand == Scalar::I8)) return MmaFormulas{mfma_a<16>, mfma_b<16>, mfma_c};
  if (k == 32 && byte_size(operand) <= 2) return MmaFormulas{mfma_a<32>, mfma_b<32>, mfma_c};
  if (k == 64 && operand == Scalar::I8) return MmaFormulas{mfma_a<64>, mfma_b<64>, mfma_c};
  return std::nullopt;
}

}  // namespace tile::sim

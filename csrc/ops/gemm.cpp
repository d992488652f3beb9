#include "ops/gemm.h"

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "ops/checks.h"
#include "ops/launch.h"
#include "support/error.h"

namespace tile {
namespace {

bool is_supported(c10::ScalarType dtype) {
  const std::optional<Scalar> scalar = scalar_for(dtype);
  return scalar && is_float(*scalar) && !is_float8(*scalar);
}

c10::SymDimVector product_sizes(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  TORCH_CHECK(!a.empty() && !b.empty(), "tile::gemm: a is ", a, " and b is ", b,
              ", but both need at least one dimension. Use * to multiply by a scalar.");
  const c10::SymInt& b_rows = b.size() == 1 ? b[0] : b[b.size() - 2];
  TORCH_CHECK(expect_equal(a.back(), b_rows), "tile::gemm: a is ", a, " and b is ", b, ", so the inner sizes ",
              a.back(), " and ", b_rows, " differ. Should one of them be transposed?");

  c10::SymDimVector sizes;
  for (size_t from_end = std::max(a.size(), b.size()); from_end > 2; --from_end) {
    const c10::SymInt in_a = from_end <= a.size() ? a[a.size() - from_end] : 1;
    const c10::SymInt in_b = from_end <= b.size() ? b[b.size() - from_end] : 1;
    TORCH_CHECK(is_one(in_a) || is_one(in_b) || expect_equal(in_a, in_b), "tile::gemm: a is ", a, " and b is ", b,
                ", so the batch sizes ", in_a, " and ", in_b, " do not broadcast. They must be equal, or one be 1.");
    sizes.push_back(is_one(in_a) ? in_b : in_a);
  }
  if (a.size() > 1) sizes.push_back(a[a.size() - 2]);
  if (b.size() > 1) sizes.push_back(b.back());
  return sizes;
}

void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& a) {
  TORCH_CHECK(tensor.device() == a.device(), "tile::gemm: a is on ", a.device(), " and ", name, " is on ",
              tensor.device(), ". Move them to one device with .to().");
}

at::Tensor gemm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                std::string_view activation, std::optional<c10::ScalarType> out_dtype) {
  const GemmResult result = check_gemm(a, b, bias, out_dtype);
  at::Tensor out = allocate_tensor(C10_AS_INTARRAYREF_SLOW(result.sizes), result.dtype, a.device());
  gemm_into(out, a, b, bias, checked_activation(activation));
  return out;
}

at::Tensor gemm_meta(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                     std::string_view activation, std::optional<c10::ScalarType> out_dtype) {
  checked_activation(activation);
  const GemmResult result = check_gemm(a, b, bias, out_dtype);
  return at::detail::empty_symint_meta(result.sizes, result.dtype, c10::kStrided, c10::kMeta, false, std::nullopt);
}

// In place of the dispatcher's message, which lists every backend and names no argument.
at::Tensor refuse_layout(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                         std::string_view /*activation*/, std::optional<c10::ScalarType> /*out_dtype*/) {
  const auto check = [](const char* name, const at::Tensor& tensor) {
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided, "tile::gemm: ", name, " has the layout ",
                                tensor.layout(), ", but must be dense. Convert it with .to_dense().");
  };
  check("a", a);
  check("b", b);
  check("bias", bias.value_or(a));
  internal_error("only an argument that is not dense leads here");
}

}  // namespace

GemmResult check_gemm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                      std::optional<c10::ScalarType> out_dtype) {
  TORCH_CHECK(a.defined() && b.defined(), "tile::gemm: ", a.defined() ? "b" : "a", " is None, but must be a tensor.");
  const c10::ScalarType dtype = a.scalar_type();
  check_device("b", b, a);
  TORCH_CHECK(b.scalar_type() == dtype, "tile::gemm: a is ", dtype_name(dtype), " and b is ",
              dtype_name(b.scalar_type()), ". Convert them to one dtype with .to().");
  TORCH_CHECK(is_supported(dtype), "tile::gemm: a and b are ", dtype_name(dtype),
              ", but must be float16, bfloat16, float32 or float64.");
  GemmResult result = {product_sizes(a.sym_sizes(), b.sym_sizes()), out_dtype.value_or(dtype)};
  TORCH_CHECK(is_supported(result.dtype), "tile::gemm: out_dtype is ", dtype_name(result.dtype),
              ", but must be float16, bfloat16, float32 or float64.");
  if (bias && bias->defined()) {
    check_device("bias", *bias, a);
    TORCH_CHECK(bias->scalar_type() == dtype || bias->scalar_type() == result.dtype, "tile::gemm: bias is ",
                dtype_name(bias->scalar_type()), ", but must have the inputs' dtype (", dtype_name(dtype),
                ") or the output's (", dtype_name(result.dtype), ").");
    TORCH_CHECK(broadcasts_to(bias->sym_sizes(), result.sizes), "tile::gemm: bias is ", bias->sym_sizes(),
                ", which does not broadcast to the product's ", c10::SymIntArrayRef(result.sizes), ".");
  }
  return result;
}

Activation checked_activation(std::string_view name) {
  const std::optional<Activation> activation = activation_named(name);
  TORCH_CHECK(activation, "tile::gemm: activation is '", name,
              "', but must be 'none', 'relu', 'gelu', 'gelu_tanh' or 'silu'.");
  return *activation;
}

at::Tensor VectorOperands::product_matrix(at::Tensor product) const {
  if (b) product = product.unsqueeze(-1);
  if (a && product.dim() > 0) product = product.unsqueeze(-2);
  while (product.dim() < 2) product = product.unsqueeze(0);
  return product;
}

at::Tensor VectorOperands::drop_from(const at::Tensor& matrix) const {
  const at::Tensor rows = a ? matrix.squeeze(-2) : matrix;
  return b ? rows.squeeze(-1) : rows;
}

TORCH_LIBRARY_FRAGMENT(tile, library) {
  library.def(
      "gemm(Tensor a, Tensor b, Tensor? bias=None, str activation='none', ScalarType? out_dtype=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("gemm", c10::kCPU, TORCH_FN(gemm));
  library.impl("gemm", c10::kCUDA, TORCH_FN(gemm));
  library.impl("gemm", c10::kMeta, TORCH_FN(gemm_meta));
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {SparseCPU, SparseCUDA, SparseCsrCPU, SparseCsrCUDA, MkldnnCPU}) {
    library.impl("gemm", key, TORCH_FN(refuse_layout));
  }
}

}  // namespace tile

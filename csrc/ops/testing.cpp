// torch.ops._tile_testing: the hooks behind torch_tile._testing that take tensors or steer the operators.
#include <torch/library.h>

#include "ir/text.h"
#include "ops/gemm.h"
#include "ops/launch.h"
#include "ops/signature.h"

namespace tile {
namespace {

// The configuration and the program that the operator would use, both as text.
std::tuple<std::string, std::string> plan_gemm(const at::Tensor& a, const at::Tensor& b,
                                               const std::optional<at::Tensor>& bias, std::string_view activation,
                                               std::optional<c10::ScalarType> out_dtype,
                                               const std::optional<std::string>& chip) {
  const GemmResult result = check_gemm(a, b, bias, out_dtype);
  const at::Tensor out = a.new_empty_symint(result.sizes, result.dtype);
  TORCH_CHECK(out.numel() > 0, "an empty product runs no program");
  const Target target = chip ? gpu_target(*chip) : device_for(a.device()).target();
  std::tuple<std::string, std::string> plan;
  reduce_to_gemm_problem(out, a, b, bias, checked_activation(activation), [&](const GemmProblem& problem, auto) {
    const GemmConfig config = gemm_config_for(problem, target);
    plan = {to_string(config), print(build_gemm(problem, config, target).program)};
  });
  return plan;
}

void check_matches(const at::Tensor& tensor, const BufferNode& buffer, FunctionRef<int64_t(const Expr&)> scalar) {
  bool matches = scalar_for(tensor.scalar_type()) == buffer.scalar && tensor.dim() == buffer.rank();
  Shape sizes;
  Shape strides;
  for (int dim = 0; dim < buffer.rank(); ++dim) {
    sizes.push_back(evaluate(buffer.shape[dim], scalar));
    strides.push_back(evaluate(buffer.strides[dim], scalar));
    matches = matches && tensor.size(dim) == sizes[dim] &&
              (tensor.stride(dim) == strides[dim] || sizes[dim] == 1 || tensor.numel() == 0);
  }
  TORCH_CHECK(matches, "the program takes ", buffer.name, " as ", name_of(buffer.scalar), " ", c10::IntArrayRef(sizes),
              " with strides ", c10::IntArrayRef(strides), ", but it is ", tensor.dtype(), " ", tensor.sizes(),
              " with strides ", tensor.strides());
}

void run_program(std::string_view text, at::TensorList tensors, c10::ArrayRef<c10::Scalar> scalars) {
  const Program program = parse_program(text);
  TORCH_CHECK(!tensors.empty() && tensors.size() == program.tensors.size() && scalars.size() == program.scalars.size(),
              "the program takes ", program.tensors.size(), " tensors and ", program.scalars.size(), " scalars, but ",
              tensors.size(), " and ", scalars.size(), " were given");
  std::vector<int64_t> values(scalars.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = bits_of(scalars[i], program.scalars[i]->type.scalar);

  const c10::Device place = tensors[0].device();
  std::vector<void*> addresses;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.device() == place, "the tensors are on ", place, " and ", tensor.device());
    check_matches(tensor, *program.tensors[addresses.size()],
                  [&](const Expr& variable) { return scalar_value(program, values, variable); });
    addresses.push_back(tensor.mutable_data_ptr());
  }
  run_on(place, *device_for(place).compile(program).bind(values), addresses);
}

}  // namespace

TORCH_LIBRARY(_tile_testing, library) {
  library.def("force_gemm_config(str? config) -> ()", &force_gemm_config);
  library.def("force_lowering(str chip) -> ()", &force_lowering);
  library.def(
      "plan_gemm(Tensor a, Tensor b, Tensor? bias, str activation, ScalarType? out_dtype, str? chip) -> (str, str)",
      &plan_gemm);
  library.def("run_program(str text, Tensor(a!)[] tensors, Scalar[] scalars) -> ()", &run_program);
}

}  // namespace tile

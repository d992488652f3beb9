#include <algorithm>

#include "graph/element.h"
#include "graph/routine.h"
#include "kernels/arguments.h"
#include "kernels/gemm_fusion.h"
#include "kernels/gemm_operands.h"
#include "kernels/nest_hosting.h"

namespace tile::graph {
namespace {

struct Factor {
  Strided b;
  Strided result;
  std::optional<Strided> bias;
  Activation activation = Activation::None;
};

struct Part {
  std::vector<Factor> factors;
  std::optional<TracedNest> epilogue;
  int reach = 1;
};

// Its addresses are those of build_gemm's tensors, then any picks, then the epilogues' and the prologue's.
struct Work {
  std::string name;
  Strided a;
  std::vector<Part> parts;
  bool picks = false;
  std::optional<TracedNest> prologue;
  int prologue_result = 0;  // which of its tensors is a
};

class ProductRoutine final : public Routine {
 public:
  explicit ProductRoutine(Work work) : work_(std::move(work)) {}

  std::optional<GemmProblem> product(const Graph& graph, const Situation& situation) const override {
    SituationReader reader(graph, situation);
    const GemmProblem joint = joint_problem(describe(reader), situation.device->target());
    return joint.batch == 0 || joint.m == 0 || joint.n == 0 ? std::nullopt : std::optional(joint);
  }

 private:
  GemmFusion describe(SituationReader& reader) const {
    const auto matrices = [&](const Strided& tensor, bool has_address = true) {
      const Shape strides = reader.strides(tensor);
      return Matrices{tensor.scalar, strides[0], strides[1], strides[2], has_address ? reader.next_alignment() : 16};
    };
    const Matrices a = matrices(work_.a);
    GemmFusion fusion;
    for (const Part& part : work_.parts) {
      std::vector<GemmProblem>& products = fusion.parts.emplace_back(GemmPart{.reach = part.reach}).products;
      for (const Factor& factor : part.factors) {
        const Sizes& sizes = factor.result.sizes;
        GemmProblem& problem = products.emplace_back(GemmProblem{
            reader.value(sizes[0]), reader.value(sizes[1]), reader.value(sizes[2]), reader.value(work_.a.sizes[2]), a,
            matrices(factor.b), matrices(factor.result, !part.epilogue)});
        if (factor.bias) problem.bias = matrices(*factor.bias);
        problem.activation = factor.activation;
        settle_unused_strides(problem);
      }
    }
    return fusion;
  }

  BoundRoutine bind_afresh(const Situation& situation, SituationReader& reader) const override {
    const Target& target = situation.device->target();
    GemmFusion fusion = describe(reader);
    GemmProblem joint = joint_problem(fusion, target);
    joint.may_split = !work_.picks && !work_.prologue;
    if (joint.batch == 0 || joint.m == 0 || joint.n == 0) return {};
    GemmConfig config = situation.choose_gemm(joint, target);
    // A forced configuration need not suit the epilogue.
    if ((config.swapped ? config.tile_m : config.tile_n) % joint.width_unit != 0)
      config = choose_gemm_config(joint, target);

    Program added;
    Shape values;
    if (work_.picks) {
      reader.next_alignment();
      const Buffer picks = added.tensors.emplace_back(
          global_buffer("picks", Scalar::I32, {Arguments(added, values).size("batch", joint.batch)},
                        {constant(Scalar::I64, 1)}, byte_size(Scalar::I32)));
      fusion.pick_b = [=](const Expr& batch) { return load(picks, {batch}); };
      fusion.b_matrices = reader.value(work_.parts[0].factors[0].b.sizes[0]);
    }
    for (size_t i = 0; i < work_.parts.size(); ++i) {
      const std::optional<TracedNest>& traced = work_.parts[i].epilogue;
      if (!traced) continue;
      const HostedNest epilogue(traced->nest, reader.next_nest(*traced, values), target, added);
      fusion.parts[i].epilogue = [epilogue, scalar = joint.c.scalar](Builder& k, const Exprs& at, GemmResults results) {
        epilogue.run(k, at, [&](int product, const Exprs& shift) {
          return convert(scalar, results(product, shift.empty() ? Expr(0) : shift[0]));
        });
      };
    }
    if (work_.prologue && target.is_sequential()) {
      // The host gains nothing by saving a launch, and has many more blocks that would repeat the work.
      const Nest& nest = work_.prologue->nest;
      const NestProblem problem = reader.next_nest(*work_.prologue, values);
      Program own = build_nest(work_.name + "_rows", nest, choose_nest_for_block(nest, problem, 1, target), target);
      append_arguments(added, own);
      added.kernels = std::move(own.kernels);
    } else if (work_.prologue) {
      const Nest& nest = work_.prologue->nest;
      const NestProblem problem = reader.next_nest(*work_.prologue, values);
      int64_t points = 1;
      for (const Nest::Axis& axis : nest.axes) points *= problem.value_of(nest, axis.extent);
      fusion.a_panel = shared_buffer("a_panel", work_.a.scalar, {points});
      fusion.fill_panel = [&, problem](Builder& k) {
        k.append(
            nest_in_each_block(nest, problem, config.threads, work_.prologue_result, fusion.a_panel, target, added));
      };
    }

    GemmProgram gemm = build_gemm(fusion, config, target);
    // A plain product shares its binary with the operator's.
    if (!added.tensors.empty()) gemm.program.kernels.back().name = work_.name;
    append_arguments(gemm.program, added);
    gemm.program.kernels.insert_range(gemm.program.kernels.begin(), added.kernels);
    std::ranges::copy(values, std::back_inserter(gemm.scalars));
    return with_tensors_in_order(situation.device->compile(gemm.program).bind(gemm.scalars),
                                 gemm.program.tensors.size());
  }

  Work work_;
};

}  // namespace

KernelCall product_call(const std::string& name, const Lowered& lowered, std::vector<TracedProducts> parts,
                        std::optional<TracedNest> prologue) {
  const Product& first = lowered[parts.front().products.front()].product;
  KernelCall call = {.name = name, .signature = name};
  const auto operand = [&](ValueId id) {
    call.add(lowered.layout(id));
    return lowered.layout(id);
  };
  Work work = {.name = name, .a = operand(first.a), .picks = first.picks.has_value()};
  for (TracedProducts& traced : parts) {
    Part& part = work.parts.emplace_back(Part{.epilogue = std::move(traced.epilogue), .reach = traced.reach});
    for (const ValueId id : traced.products) {
      const Product& product = lowered[id].product;
      Factor& factor = part.factors.emplace_back(
          Factor{operand(product.b), part.epilogue ? lowered.layout(id) : operand(id), {}, product.activation});
      if (product.bias) factor.bias = operand(*product.bias);
      call.signature += format("{} {} {} {}\n", static_cast<int>(product.activation), name_of(factor.result.scalar),
                               part.epilogue.has_value(), product.bias.has_value());
    }
    call.signature += format("reach {}\n", part.reach);
  }
  if (first.picks) operand(*first.picks);
  for (const Part& part : work.parts) {
    if (part.epilogue) call.add(*part.epilogue);
  }
  if (prologue) {
    call.add(*prologue);
    work.prologue_result = static_cast<int>(std::ranges::find(prologue->addresses, work.a.storage, &Address::storage) -
                                            prologue->addresses.begin());
    work.prologue = std::move(prologue);
  }
  call.signature += format("a is {}", work.prologue_result);
  call.routine = std::make_shared<ProductRoutine>(std::move(work));
  return call;
}

}  // namespace tile::graph

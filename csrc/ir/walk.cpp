#include "ir/walk.h"

#include <algorithm>

namespace tile {
namespace {

// The const overloads share the others' code; nothing is changed through these references.
Stmt& unconst(const Stmt& stmt) { return const_cast<Stmt&>(stmt); }

std::vector<Region*> regions(Stmt& stmt) {
  if (auto* copy = stmt.as<Copy>()) return {&copy->source, &copy->destination};
  if (auto* gemm = stmt.as<Gemm>()) return {&gemm->a, &gemm->b};
  return {};
}

// The buffers that a statement names as a whole. Some may be absent.
std::vector<Buffer*> whole_buffers(Stmt& stmt) {
  if (auto* loop = stmt.as<For>()) return {&loop->tickets};
  if (auto* gemm = stmt.as<Gemm>()) return {&gemm->c};
  if (auto* wait = stmt.as<GemmWait>()) return {&wait->accumulator};
  if (auto* store = stmt.as<Store>(); store != nullptr && store->atomic) return {&store->atomic->previous};
  if (auto* reduce = stmt.as<Reduce>()) return {&reduce->source, &reduce->destination, &reduce->scratch};
  return {};
}

void rename(Expr& bound, Exprs& variables, Exprs& values, const Expr& fresh) {
  variables.push_back(bound);
  values.push_back(fresh);
  bound = fresh;
}

void instantiate_in_place(Block& block, Exprs variables, Exprs values) {
  for (Stmt& stmt : block) {
    for_each_expr(stmt, [&](Expr& expr) { expr = substitute(expr, variables, values); });
    const auto refresh = [&](Expr& bound) { rename(bound, variables, values, make_node(*bound.get())); };
    if (auto* let = stmt.as<Let>()) refresh(let->variable);
    if (auto* loop = stmt.as<For>()) refresh(loop->variable);
    if (auto* loop = stmt.as<Parallel>()) std::ranges::for_each(loop->variables, refresh);
    for (Block* child : children(stmt)) instantiate_in_place(*child, variables, values);
  }
}

void add_expression_accesses(const Expr& expr, std::vector<Access>& result) {
  visit(expr, [&](const Expr& node) {
    if (node->op == Op::Load) result.push_back({node->buffer, false, Exprs(node->args.begin() + 1, node->args.end())});
    if (node->op == Op::AddressOf) result.insert(result.end(), {{node->buffer, false}, {node->buffer, true}});
  });
}

}  // namespace

bool is_collective(const Stmt& stmt) {
  if (const auto* copy = stmt.as<Copy>()) {
    return copy->mode != CopyMode::Bulk || copy->source.buffer->scope != Scope::Global;
  }
  return stmt.as<Parallel>() != nullptr || stmt.as<Gemm>() != nullptr || stmt.as<GemmWait>() != nullptr ||
         stmt.as<Reduce>() != nullptr;
}

std::vector<Block*> children(Stmt& stmt) {
  if (auto* branch = stmt.as<If>()) return {&branch->then, &branch->otherwise};
  if (auto* loop = stmt.as<For>()) return {&loop->body};
  if (auto* loop = stmt.as<Parallel>()) return {&loop->body};
  std::vector<Block*> blocks;
  if (auto* split = stmt.as<Roles>()) {
    for (Role& role : split->roles) blocks.push_back(&role.body);
  }
  return blocks;
}

std::vector<const Block*> children(const Stmt& stmt) {
  const std::vector<Block*> blocks = children(unconst(stmt));
  return {blocks.begin(), blocks.end()};
}

void walk(Block& block, FunctionRef<void(Stmt&)> visitor) {
  for (Stmt& stmt : block) {
    visitor(stmt);
    for (Block* child : children(stmt)) walk(*child, visitor);
  }
}

void walk(const Block& block, FunctionRef<void(const Stmt&)> visitor) {
  for (const Stmt& stmt : block) walk(stmt, visitor);
}

void walk(const Stmt& stmt, FunctionRef<void(const Stmt&)> visitor) {
  visitor(stmt);
  for (const Block* child : children(stmt)) walk(*child, visitor);
}

void rewrite(Block& block, FunctionRef<void(Stmt&, Block&)> replace) {
  Block result;
  result.reserve(block.size());
  for (Stmt& stmt : block) {
    for (Block* child : children(stmt)) rewrite(*child, replace);
    replace(stmt, result);
  }
  block = std::move(result);
}

void for_each_expr(Stmt& stmt, FunctionRef<void(Expr&)> visitor) {
  const auto each = [&](Exprs& exprs) { std::ranges::for_each(exprs, visitor); };
  for (Region* region : regions(stmt)) each(region->origin);
  if (auto* let = stmt.as<Let>()) {
    visitor(let->value);
  } else if (auto* store = stmt.as<Store>()) {
    each(store->indices);
    visitor(store->value);
    visitor(store->mask);
  } else if (auto* branch = stmt.as<If>()) {
    visitor(branch->condition);
  } else if (auto* loop = stmt.as<For>()) {
    for (Expr* bound : {&loop->begin, &loop->end, &loop->step}) visitor(*bound);
    if (loop->condition.defined()) visitor(loop->condition);
  } else if (auto* instruction = stmt.as<Instruction>()) {
    each(instruction->outputs);
    each(instruction->inputs);
  } else if (auto* copy = stmt.as<Copy>()) {
    if (copy->mbarrier.defined()) visitor(copy->mbarrier);
  } else if (auto* gemm = stmt.as<Gemm>()) {
    visitor(gemm->accumulate);
  }
}

void for_each_expr(const Stmt& stmt, FunctionRef<void(const Expr&)> visitor) {
  for_each_expr(unconst(stmt), [&](Expr& expr) { visitor(expr); });
}

void transform(Block& block, FunctionRef<Expr(const Expr&)> rewrite) {
  walk(block, [&](Stmt& stmt) { for_each_expr(stmt, [&](Expr& expr) { expr = transform(expr, rewrite); }); });
}

Block instantiate(const Block& block, const Exprs& variables, const Exprs& values) {
  Block copy = block;
  instantiate_in_place(copy, variables, values);
  return copy;
}

std::vector<Access> own_accesses(const Stmt& stmt) {
  std::vector<Access> result;
  for_each_expr(stmt, [&](const Expr& expr) { add_expression_accesses(expr, result); });
  if (const auto* store = stmt.as<Store>()) {
    if (store->atomic) result.push_back({store->buffer, false, store->indices});
    result.push_back({store->buffer, true, store->indices});
    if (store->atomic && store->atomic->previous) result.push_back({store->atomic->previous, true, {0}});
  } else if (const auto* instruction = stmt.as<Instruction>()) {
    for (const Expr& output : instruction->outputs) result.push_back({output->buffer, true});
  } else if (const auto* copy = stmt.as<Copy>()) {
    result.push_back({copy->source.buffer, false, {}, &copy->source});
    result.push_back({copy->destination.buffer, true, {}, &copy->destination});
  } else if (const auto* gemm = stmt.as<Gemm>()) {
    for (const Region* operand : {&gemm->a, &gemm->b}) result.push_back({operand->buffer, false, {}, operand});
    result.insert(result.end(), {{gemm->c, false}, {gemm->c, true}});
  } else if (const auto* wait = stmt.as<GemmWait>()) {
    if (wait->accumulator) result.push_back({wait->accumulator, true});
  } else if (const auto* reduce = stmt.as<Reduce>()) {
    result.push_back({reduce->source, false});
    if (reduce->accumulate) result.push_back({reduce->destination, false});
    result.push_back({reduce->destination, true});
    if (reduce->scratch) result.insert(result.end(), {{reduce->scratch, true}, {reduce->scratch, false}});
  }
  return result;
}

std::vector<Access> accesses(const Stmt& stmt) {
  std::vector<Access> result;
  walk(stmt, [&](const Stmt& inner) { std::ranges::move(own_accesses(inner), std::back_inserter(result)); });
  return result;
}

std::vector<Access> accesses(const Block& block) {
  std::vector<Access> result;
  for (const Stmt& stmt : block) std::ranges::move(accesses(stmt), std::back_inserter(result));
  return result;
}

bool touches(const Stmt& stmt, const Buffer& buffer) {
  return std::ranges::any_of(accesses(stmt), [&](const Access& access) { return access.buffer == buffer; });
}

bool writes(const Block& block, const Buffer& buffer) {
  return std::ranges::any_of(accesses(block),
                             [&](const Access& access) { return access.writes && access.buffer == buffer; });
}

std::vector<Buffer> buffers_in(const Block& block) {
  std::vector<Buffer> buffers;
  for (const Access& access : accesses(block)) {
    if (std::ranges::find(buffers, access.buffer) == buffers.end()) buffers.push_back(access.buffer);
  }
  return buffers;
}

void replace_buffers(Stmt& stmt, const BufferMap& replacements, const Exprs& leading) {
  // Returns how many indices it put in front.
  const auto replace = [&](Buffer& buffer, Exprs& indices, int first_index) -> size_t {
    const auto found = replacements.find(buffer);
    if (found == replacements.end()) return 0;
    const bool grows = found->second->rank() > buffer->rank();
    if (grows) indices.insert(indices.begin() + first_index, leading.begin(), leading.end());
    buffer = found->second;
    return grows ? leading.size() : 0;
  };
  for_each_expr(stmt, [&](Expr& expr) {
    expr = transform(expr, [&](const Expr& node) {
      if (!node->buffer || !replacements.contains(node->buffer)) return node;
      ExprNode moved = *node.get();
      replace(moved.buffer, moved.args, node->op == Op::Load ? 1 : 0);
      return make_node(std::move(moved));
    });
  });
  if (auto* store = stmt.as<Store>()) replace(store->buffer, store->indices, 0);
  for (Region* region : regions(stmt)) {
    region->extents.insert(region->extents.begin(), replace(region->buffer, region->origin, 0), 1);
  }
  Exprs unindexed;
  for (Buffer* buffer : whole_buffers(stmt)) replace(*buffer, unindexed, 0);
  for (Block* child : children(stmt)) replace_buffers(*child, replacements, leading);
}

void replace_buffers(Block& block, const BufferMap& replacements, const Exprs& leading) {
  for (Stmt& stmt : block) replace_buffers(stmt, replacements, leading);
}

}  // namespace tile

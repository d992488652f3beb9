// Works out which elements the lanes of the first wave touch in each access, counts the extra passes that a layout
// would cost them, and tries arrangements and swizzles until one costs none. A tile keeps its size and its contiguous
// dimension, and every access its width.
#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "ir/walk.h"
#include "passes/memory_access.h"
#include "passes/passes.h"

namespace tile {
namespace {

constexpr int kBankBytes = 4;
constexpr int kMostBanks = 64;
constexpr int64_t kRoundsPerLoop = 16;

// Accesses that differ only in where they start.
struct Pattern {
  const BankRule* rule = nullptr;
  std::vector<Shape> elements;  // the first of each lane that is served with lane 0
  int64_t count = 0;
};

struct Usage {
  std::map<Shape, Pattern> patterns;
  int64_t widest = 1;  // of any access, in elements
  bool is_pinned = false;
};

class Survey {
 public:
  explicit Survey(const Target& target) : target_(target) {}

  std::unordered_map<Buffer, Usage> usages;

  void visit(const Block& block, const For* vector, int64_t rounds) {
    for (const Stmt& stmt : block) {
      if (const auto* let = stmt.as<Let>()) values_[let->variable.get()] = let->value;
      for_each_expr(stmt, [&](const Expr& root) {
        tile::visit(root, [&](const Expr& node) {
          if (node->op == Op::AddressOf) usages[node->buffer].is_pinned = true;
          if (node->op != Op::Load) return;
          note(node->buffer, {node->args.begin() + 1, node->args.end()}, node->type.lanes, false, vector, rounds);
        });
      });
      if (const auto* store = stmt.as<Store>())
        note(store->buffer, store->indices, store->value->type.lanes, true, vector, rounds);
      const auto* loop = stmt.as<For>();
      const bool is_vector = loop != nullptr && loop->kind == LoopKind::Vectorized;
      const int64_t inner = loop == nullptr || is_vector ? rounds : std::min(rounds * kRoundsPerLoop, int64_t{1} << 24);
      for (const Block* child : children(stmt)) visit(*child, is_vector ? loop : vector, inner);
    }
  }

 private:
  // In the first round of every loop.
  int64_t value_in(const Expr& expr, int lane) const {
    return evaluate(expr, [&](const Expr& leaf) -> int64_t {
      if (leaf->op == Op::ThreadIndex) return lane;
      const auto bound = values_.find(leaf.get());
      if (bound != values_.end() && !bound->second->is_data) return value_in(bound->second, lane);
      return std::clamp<int64_t>(0, leaf->bounds.min, leaf->bounds.max);
    });
  }

  Shape element_in(const Exprs& indices, int lane) const {
    Shape element;
    for (const Expr& index : indices) element.push_back(value_in(index, lane));
    return element;
  }

  void note(const Buffer& buffer, const Exprs& indices, int lanes, bool writes, const For* vector, int64_t rounds) {
    if (buffer->scope != Scope::Shared) return;
    Usage& usage = usages[buffer];
    usage.is_pinned |= lanes > 1;
    const int64_t extent = vector != nullptr ? *as_integer(vector->end) : 1;
    if (std::ranges::any_of(indices, [](const Expr& index) { return index->is_data; })) {
      usage.widest =
          std::max<int64_t>(usage.widest, std::gcd<int64_t>(extent, target_.vector_bytes / byte_size(buffer->scalar)));
      return;
    }
    const Shape first = element_in(indices, 0);
    Shape key = {writes ? 1 : 0, extent};
    for (const Expr& index : indices) key.push_back(vector != nullptr && uses(index, vector->variable) ? 1 : 0);
    for (int lane = 1; lane < target_.wave_size; lane *= 2) {
      std::ranges::transform(element_in(indices, lane), first, std::back_inserter(key), std::minus());
    }
    Pattern& pattern = usage.patterns[key];
    pattern.count += rounds;
    if (pattern.rule != nullptr) return;

    const int64_t width = vector == nullptr ? 1
                                            : vector_width(buffer, element_offset(buffer, indices), true,
                                                           vector->variable, extent, target_);
    usage.widest = std::max(usage.widest, width);
    pattern.rule = &*std::ranges::find_if(target_.bank_rules, [&](const BankRule& rule) {
      return rule.writes == writes && rule.bytes >= width * byte_size(buffer->scalar);
    });
    for (int lane = 0; lane < target_.wave_size; ++lane) {
      if ((pattern.rule->lanes >> lane & 1) != 0) pattern.elements.push_back(element_in(indices, lane));
    }
  }

  const Target& target_;
  std::unordered_map<const ExprNode*, Expr> values_;
};

// The patterns' offsets in one arrangement of a tile, to try swizzles on.
class Trial {
 public:
  Trial(const Usage& usage, const Layout& arrangement, int element_bytes) : element_bytes_(element_bytes) {
    for (const auto& [key, pattern] : usage.patterns) {
      Shape& offsets = offsets_.emplace_back(&pattern, Shape()).second;
      for (const Shape& element : pattern.elements) offsets.push_back(arrangement.index(Axis::Offset, element));
    }
  }

  // The passes beyond the first, or any number from `limit` on if there are as many.
  int64_t cost(const Swizzle& swizzle, int64_t limit) const {
    int64_t total = 0;
    Shape pieces;
    for (const auto& [pattern, offsets] : offsets_) {
      const BankRule& rule = *pattern->rule;
      pieces.clear();
      for (const int64_t offset : offsets) pieces.push_back(swizzle.apply(offset) * element_bytes_ / rule.bytes);
      std::ranges::sort(pieces);
      pieces.erase(std::ranges::unique(pieces).begin(), pieces.end());
      std::array<int, kMostBanks> wanted = {};
      for (const int64_t piece : pieces) ++wanted[floor_mod(piece, rule.banks * kBankBytes / rule.bytes)];
      total += (std::ranges::max(wanted) - 1) * pattern->count;
      if (total >= limit) break;
    }
    return total;
  }

 private:
  int element_bytes_;
  std::vector<std::pair<const Pattern*, Shape>> offsets_;
};

// The powers of two from `most` down to `least` that divide `extent`.
Shape divisors(int64_t extent, int64_t least, int64_t most) {
  Shape result;
  for (int64_t divisor = most; divisor >= least; divisor /= 2) {
    if (extent % divisor == 0) result.push_back(divisor);
  }
  return result;
}

// Patches of `height` rows of `width`, a few of them side by side, and those one under another.
std::vector<Layout> arrangements(const Layout& current, int along, int down, int64_t narrowest, int element_bytes) {
  constexpr int64_t kLineBytes = 128;
  constexpr int64_t kTallest = 32;
  constexpr int64_t kMostAbreast = 8;
  const Shape& shape = current.shape();
  std::vector<Layout> result;
  for (const int64_t width : divisors(shape[along], narrowest, kLineBytes / element_bytes)) {
    for (const int64_t abreast : divisors(shape[along] / width, 1, kMostAbreast)) {
      for (const int64_t height : abreast == 1 ? Shape{1} : divisors(shape[down], 2, kTallest)) {
        std::vector<Digit> digits = {{Axis::Offset, width, along, 1},
                                     {Axis::Offset, height, down, 1},
                                     {Axis::Offset, abreast, along, width},
                                     {Axis::Offset, shape[down] / height, down, height},
                                     {Axis::Offset, shape[along] / (width * abreast), along, width * abreast}};
        for (const Digit& digit : current.digits()) {
          if (digit.dim != along && digit.dim != down) digits.push_back(digit);
        }
        result.emplace_back(shape, digits);
      }
    }
  }
  return result;
}

Layout best_layout(const Layout& current, const Usage& usage, int element_bytes) {
  constexpr int64_t kMostChunks = 16;
  constexpr int64_t kSpanBytes = int64_t{kMostBanks} * kBankBytes;
  const std::vector<Digit>& digits = current.digits();
  const auto second = std::ranges::find_if(digits, [&](const Digit& digit) { return digit.dim != digits[0].dim; });
  if (second == digits.end() || current.is_padded() || current.is_replicated()) return current;
  int64_t lowest = Trial(usage, current, element_bytes).cost({}, std::numeric_limits<int64_t>::max());
  if (lowest == 0) return current;

  const int64_t cells = current.shape()[digits[0].dim] * current.shape()[second->dim];
  const int64_t narrowest = std::max<int64_t>(usage.widest, kBankBytes / element_bytes);
  std::vector<std::pair<Layout, Trial>> trials;
  for (const Layout& layout : arrangements(current, digits[0].dim, second->dim, narrowest, element_bytes))
    trials.emplace_back(layout, Trial(usage, layout, element_bytes));
  // Each chunk may need an address of its own in a register, so the fewest come first.
  std::vector<Swizzle> swizzles = {{}};
  for (int64_t chunks = 2; chunks <= kMostChunks; chunks *= 2) {
    for (int64_t unit = narrowest; unit * chunks * element_bytes <= kSpanBytes; unit *= 2) {
      for (int64_t line = unit * chunks; cells % (line * chunks) == 0; line *= 2)
        swizzles.push_back({unit, chunks, line});
    }
  }
  Layout best = current;
  for (const Swizzle& swizzle : swizzles) {
    for (const auto& [layout, trial] : trials) {
      const int64_t cost = trial.cost(swizzle, lowest);
      if (cost >= lowest) continue;
      best = {layout.shape(), layout.digits(), swizzle};
      lowest = cost;
      if (lowest == 0) return best;
    }
  }
  return best;
}

}  // namespace

void avoid_bank_conflicts(Kernel& kernel, const Target& target) {
  if (target.bank_rules.empty()) return;
  Survey survey(target);
  survey.visit(kernel.body, nullptr, 1);
  BufferMap swizzled;
  for (const auto& [buffer, usage] : survey.usages) {
    if (buffer->scope != Scope::Shared || usage.is_pinned || !buffer->layout) continue;
    Layout layout = best_layout(*buffer->layout, usage, byte_size(buffer->scalar));
    if (layout != *buffer->layout) swizzled[buffer] = with_layout(buffer, std::move(layout));
  }
  replace_buffers(kernel.body, swizzled);
}

}  // namespace tile

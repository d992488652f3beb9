// Buffer accesses add a short offset of each lane's to an address that the wave shares.
#pragma once

#include <optional>

#include "ir/divergence.h"
#include "ir/program.h"

namespace tile::codegen {

// Parts that add up to an element's offset. The last three are not negative, and together within the reach.
struct SplitOffset {
  Expr common;
  Expr own;
  Expr fixed;  // from the kernel's parameters alone
  int64_t constant = 0;
};

class OffsetSplitter {
 public:
  explicit OffsetSplitter(const Kernel& kernel) : kernel_(kernel), by_thread_(kernel.body) {}

  // Nothing unless the lanes' offsets differ, and are provably within `reach` of each other.
  std::optional<SplitOffset> operator()(const Expr& offset, int64_t reach) const;
  bool is_uniform(const Expr& expr) const { return !by_thread_.of(expr); }

 private:
  struct Terms {
    Expr varying = constant(Scalar::I64, 0);
    Exprs uniform;
  };

  void expand(const Expr& sum, const Expr& factor, Terms& terms) const;
  bool is_fixed_at_launch(const Expr& expr) const;

  const Kernel& kernel_;
  Divergence by_thread_;
};

}  // namespace tile::codegen

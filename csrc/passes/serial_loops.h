// Loop nests for a block that is one thread with vector lanes.
#pragma once

#include "ir/builder.h"
#include "targets/target.h"

namespace tile::serial {

// The lanes of a register. Narrow types count as 32 bits, which is what arithmetic on them mostly widens to.
int64_t lanes_of(Scalar scalar, const Target& target);

// Cuts [begin, end) into runs of `width`: a loop over the whole ones, then a shorter one if any is left.
void for_each_run(Builder& b, int64_t begin, int64_t end, int64_t width,
                  FunctionRef<void(const Expr& first, int64_t count)> body);

// Cuts a box into smaller ones of `widths`, with dimension `innermost` varying fastest and the others in order.
void for_each_box(Builder& b, const Shape& extents, const Shape& widths, int innermost,
                  FunctionRef<void(const Exprs& origin, const Shape& counts)> body);

// Runs of `lanes` along `dim`, and single points along the rest.
Shape widths_along(size_t rank, int dim, int64_t lanes);

// `point`, moved by `distance` along `dim`.
Exprs moved(Exprs point, int dim, const Expr& distance);

// Vector i of the result holds lane i of each of `rows`, which are as many as they have lanes.
Exprs transposed(Builder& b, Exprs rows);
// Lane i of the result is the sum of all lanes of rows[i], for the same.
Expr row_sums(Builder& b, Exprs rows);

}  // namespace tile::serial

// A product's matrices as global buffers of batch x rows x columns.
#pragma once

#include "kernels/arguments.h"
#include "kernels/gemm.h"

namespace tile {

// The same product with rows and columns exchanged: c' = b' * a'.
GemmProblem transposed(const GemmProblem& problem);

// The stride of a dimension of size 1 means nothing, so it is given the value it has in a padded, dense matrix. That
// keeps vectors on the same kernels as the matrices they are part of.
void settle_unused_strides(GemmProblem& problem);

// Whether rows, rather than columns, are the closer together in memory.
bool is_column_major(const Matrices& matrices);

// Whether the target can move the matrices in its widest pieces.
bool is_aligned(const Matrices& matrices, int64_t rows, int64_t columns, bool is_output, const Target& target);

// What matrix instructions should be given for the problem's a and b.
Scalar multiplied_as(const GemmProblem& problem, const Target& target);

// How the product wants an operand.
struct OperandForm {
  Scalar scalar = Scalar::F32;
  int k_dim = 1;
  int64_t piece_depth = 0;  // unless zero, each run of so many numbers along k is replaced by runs of their pieces
  int64_t step = 1;         // along k
};

class OperandBuilder {
 public:
  OperandBuilder(Program& program, Arguments& arguments, int64_t batch, const Target& target)
      : program_(program), arguments_(arguments), batch_(batch), target_(target) {}

  // A tensor of the caller's. Where it is broadcast, its batch is 1.
  Buffer tensor(const std::string& name, const Matrices& matrices, int64_t rows, int64_t columns,
                bool is_output = false, const OperandForm& form = {});
  // The same for a bias, which is usually one row or one column.
  Buffer bias(const Matrices& matrices, int64_t rows, int64_t columns);
  // What the product should read: the tensor, or an aligned copy that a kernel of its own makes first. That pays even
  // for one use, as the product reads each element many times. The tensor is added to the program's.
  Buffer readable(const std::string& name, const Matrices& matrices, int64_t rows, int64_t columns,
                  const OperandForm& form);

 private:
  Program& program_;
  Arguments& arguments_;
  int64_t batch_;
  const Target& target_;
};

// The index of a batch in a buffer that may be broadcast.
Expr batch_in(const Buffer& buffer, const Expr& batch);

}  // namespace tile

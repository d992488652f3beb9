// A nest's terms as statements, for its own kernels and for those that host one.
#pragma once

#include <unordered_map>

#include "kernels/nest.h"

namespace tile {

// What each term depends on.
class NestAnalysis {
 public:
  explicit NestAnalysis(const Nest& nest);

  struct Facts {
    std::vector<int> operands;
    uint64_t axes = 0;     // a bit for each that it varies along
    int stage = 0;         // how many reductions follow each other on the way to it, itself included
    bool locates = false;  // some access needs it for an index or a mask
  };

  const Facts& operator[](int term) const { return terms_[static_cast<size_t>(term)]; }
  // Negative for a variable that is no term's.
  int term_of(const Expr& variable) const;
  bool varies_in_row(int term) const { return ((*this)[term].axes & reduced_axes_) != 0; }
  bool varies_along_last(int term) const { return ((*this)[term].axes & last_axis_) != 0; }
  bool reduces() const { return reduced_axes_ != 0; }
  // How many times the reduced axes are walked, if reductions are not paired.
  int passes() const { return passes_; }

 private:
  std::vector<Facts> terms_;
  std::unordered_map<const ExprNode*, int> by_variable_;
  uint64_t reduced_axes_ = 0;
  uint64_t last_axis_ = 0;
  int passes_ = 0;
};

// Adds a nest's parameters and tensors to a program's.
class NestBody {
 public:
  NestBody(const Nest& nest, const NestFacts& facts, const Target& target, Program& program);

  const Nest& nest() const { return nest_; }
  const NestAnalysis& analysis() const { return analysis_; }
  Scalar index_type() const { return index_type_; }
  const Expr& extent(int axis) const { return extents_[static_cast<size_t>(axis)]; }
  const Buffer& buffer(int tensor) const { return buffers_[static_cast<size_t>(tensor)]; }
  Expr count(const std::vector<int>& axes) const;
  // Sets the indices of `axes` from a row-major count of their points. Past the end, only the first is out of range.
  void locate(Expr flat, const std::vector<int>& axes, Exprs& position) const;

  // The terms at one point. Each is emitted when it is first needed.
  class Point {
   public:
    // `inside` says whether the point exists. Terms that use no index of an axis may leave it undefined.
    Point(const NestBody& body, Builder& builder, Exprs position, Expr inside);

    void give(int term, Expr value) { values_[static_cast<size_t>(term)] = std::move(value); }
    Expr operator[](int term);
    Expr evaluate(const Expr& expr);
    // A store or a check.
    void perform(int term);
    // One store may overwrite what another loads, so all values come first.
    void store(const std::vector<int>& terms);
    void store_all();

   private:
    Exprs indices(const Nest::Term& term);

    const NestBody& body_;
    Builder& b_;
    Exprs position_;
    Expr inside_;
    Exprs values_;
  };

 private:
  Expr size(const Expr& size) const;

  const Nest& nest_;
  NestAnalysis analysis_;
  bool sequential_;
  Scalar index_type_;
  std::unordered_map<const ExprNode*, Expr> parameters_;
  Exprs extents_;
  std::vector<Buffer> buffers_;
};

// What leaves a value unchanged under Add, Mul, Min or Max.
Expr neutral_element(Op combine, Scalar scalar);

}  // namespace tile

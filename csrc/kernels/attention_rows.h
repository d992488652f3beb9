#pragma once

#include "kernels/attention_hooks.h"

namespace tile {

// Some rows of one head of a sequence, in any of attention's tensors.
struct HeadRows {
  Expr outer;
  Expr head;
  Expr first;

  HeadRows(const SequenceRows& sequence, Expr head, const Expr& first)
      : outer(sequence.outer), head(std::move(head)), first(sequence.first + first) {}

  Exprs at(const Expr& row) const { return {outer, head, first + row}; }
  Exprs at(const Expr& row, const Expr& column) const { return {outer, head, first + row, column}; }
  void copy(Builder& k, const Buffer& tensor, const Buffer& tile, Location where = Location::current()) const {
    k.copy({tensor, at(0, 0), tile->constant_shape()}, tile, where);
  }
};

// Fills a tile with one head's rows, from the one that it is told.
inline auto tiles_of(const Buffer& tensor, const SequenceRows& sequence, const Expr& head) {
  return
      [=](Builder& k, const Expr& first, const Buffer& tile) { HeadRows(sequence, head, first).copy(k, tensor, tile); };
}

}  // namespace tile

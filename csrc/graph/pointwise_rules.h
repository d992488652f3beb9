// What each pointwise operator computes, rounding where eager PyTorch does on the node's device.
#pragma once

#include <optional>
#include <string>

#include "graph/element.h"

namespace tile::graph {

// Why a node cannot be part of a pointwise kernel, or nothing if it can.
std::optional<std::string> why_not_pointwise(const Graph& graph, const Node& node);

// One element of the result of a node that can.
Expr compute_element(const Graph& graph, const Node& node, Element::Read read);

}  // namespace tile::graph

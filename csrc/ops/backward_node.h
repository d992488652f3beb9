// The part of an autograd node that keeps some of an operator's arguments.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <array>

namespace tile {

template <size_t kSaved>
class BackwardNode : public torch::autograd::TraceableFunction {
 public:
  using Saved = std::array<at::Tensor, kSaved>;

  // Any of them may be undefined.
  explicit BackwardNode(const Saved& arguments) {
    for (size_t i = 0; i < kSaved; ++i) saved_[i] = torch::autograd::SavedVariable(arguments[i], false);
  }

  void release_variables() final {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& each : saved_) each.reset_data();
  }

 private:
  // One for each of the node's edges, from that of the only result.
  virtual torch::autograd::variable_list gradients(const at::Tensor& grad, const Saved& saved) = 0;

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) final {
    const std::scoped_lock lock(mutex_);
    if (!grads[0].defined()) return torch::autograd::variable_list(num_outputs());
    Saved saved;
    std::ranges::transform(saved_, saved.begin(), [](const auto& each) { return each.unpack(); });
    return gradients(grads[0], saved);
  }

  std::array<torch::autograd::SavedVariable, kSaved> saved_;
};

// Makes a new node the origin of `out`, with an edge to each input.
template <class Node>
void attach(const at::Tensor& out, torch::autograd::edge_list inputs, auto&&... arguments) {
  const std::shared_ptr<Node> node(new Node(std::forward<decltype(arguments)>(arguments)...),
                                   torch::autograd::deleteNode);
  node->set_next_edges(std::move(inputs));
  torch::autograd::set_history(out, node);
}

}  // namespace tile

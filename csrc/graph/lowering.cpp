#include "graph/lowering.h"

#include <algorithm>
#include <numeric>

#include "graph/foreach.h"
#include "graph/pointwise_rules.h"

namespace tile::graph {
namespace {

using Kind = Definition::Kind;

const Rule* find_rule(std::string_view name) {
  for (const auto rules :
       {view_rules(), creation_rules(), product_rules(), attention_rules(), reduction_rules(), norm_rules(),
        cross_entropy_rules(), indexing_rules(), window_rules(), convolution_rules(), special_rules()}) {
    for (const Rule& rule : rules) {
      if (is_overload(name, rule.op, rule.overloads)) return &rule;
    }
  }
  return nullptr;
}

// Tracing keeps the strides of a tensor that may be empty positive, where they mean nothing.
Size stride_of(const Expr& stride) {
  return Size::of(transform(stride, [](const Expr& node) {
    if (node->op != Op::Max) return node;
    return is_constant(node->args[0], 1) ? node->args[1] : is_constant(node->args[1], 1) ? node->args[0] : node;
  }));
}

Size size_in(const Argument& argument) {
  if (const auto* integer = argument.as<int64_t>()) return *integer;
  if (const auto* size = argument.as<Expr>()) return Size::of(*size);
  decline("one of its sizes does not follow from the graph's");
}

Strided without_ones(Strided tensor) {
  for (int dim = tensor.rank(); dim-- > 0;) {
    if (tensor.sizes[dim] != 1) continue;
    tensor.sizes.erase(tensor.sizes.begin() + dim);
    tensor.strides.erase(tensor.strides.begin() + dim);
  }
  return tensor;
}

// Zeros, should anything read them.
Definition undefined_map(const Strided& layout) {
  return {.kind = Kind::Map,
          .layout = layout,
          .formula = [scalar = layout.scalar](Tracer&, const Indices&) { return zero(scalar); },
          .is_undefined = true};
}

int wrapped(int64_t dim, int rank) { return static_cast<int>(dim < 0 ? dim + std::max(rank, 1) : dim); }

}  // namespace

bool is_overload(std::string_view name, std::string_view op, std::string_view overloads) {
  const size_t dot = name.rfind('.');
  return op == name.substr(0, dot) && format(" {} ", overloads).contains(format(" {} ", name.substr(dot + 1)));
}

Lowered lower_graph(Graph graph) {
  expand_foreach(graph);
  return Lowering(std::move(graph)).run();
}

Lowering::Lowering(Graph graph) : lowered_{.graph = std::move(graph)}, returned_(values_in(lowered_.graph.outputs)) {
  lowered_.definitions.resize(lowered_.graph.values.size());
  for (int index = 0; index < std::ssize(lowered_.definitions); ++index) describe({index});
}

void Lowering::describe(ValueId id) {
  Definition& definition = lowered_.definitions[id.index] = {};
  const TensorType* type = graph().tensor({id});
  if (why_not_in_kernel(type) || !type->strides) return;
  Strided& layout = definition.layout.emplace(Strided{graph().scalar(id), type->device, {}, {}, id});
  for (const Expr& size : type->sizes) layout.sizes.push_back(Size::of(size));
  for (const Expr& stride : *type->strides) layout.strides.push_back(stride_of(stride));
}

Lowered Lowering::run() {
  for (node_ = 0; node_ < std::ssize(graph().nodes); ++node_) {
    const size_t events = lowered_.events.size();
    try {
      lower_node();
    } catch (const Declined& declined) {
      lowered_.events.resize(events);
      std::erase_if(shared_, [&](const Shared& each) { return lowered_[each.value].node == node_; });
      for (const ValueId id : node().results) describe(id);
      lowered_.events.push_back({std::nullopt, node_, declined.what()});
    }
    if (node().effect == Effect::Mutation) last_mutation_ = node_;
  }
  draw_seeds();
  return std::move(lowered_);
}

void Lowering::lower_node() {
  if (node().callback) decline("the dispatcher cannot call it, so it runs in Python");
  const Rule* rule = find_rule(node().op);
  if (rule == nullptr && !is_pointwise(node())) decline("there is no kernel for this operator");
  device_.clear();
  for (const ValueId id : node().results) {
    const Value& value = graph()[id];
    if (!value.tensor && !value.number && node().results.size() > 1) continue;  // a gradient that nobody asked for
    if (auto reason = why_not_in_kernel(graph().tensor({id}))) decline(*reason);
    if (!lowered_[id].layout || !value.bindings.empty()) decline("its result's layout is only known once it has run");
    if (device_.empty()) device_ = value.tensor->device;
    // An assignment to a slice passes through a value with the slice's gaps, which nothing can see.
    const Strided& traced = (*this)[id];
    if (node().effect == Effect::None && !traced.dense_order() && is_only_inserted(id)) {
      lowered_.definitions[id.index].layout->strides = dense(traced.scalar, traced.sizes, id).strides;
    }
  }
  if (rule != nullptr) return rule->lower(*this);
  lower_pointwise(*this);
}

bool Lowering::is_only_inserted(ValueId id) const {
  const auto is_blind = [&](const Node& later) {
    const bool inserts = later.op == "aten.slice_scatter.default" || later.op == "aten.select_scatter.default";
    return inserts || is_pointwise(later) || !std::ranges::contains(values_in(later.arguments), id);
  };
  return !std::ranges::contains(returned_, id) &&
         std::all_of(graph().nodes.begin() + node_, graph().nodes.end(), is_blind);
}

// One call of ATen's generator serves the whole graph, and keeps it random when it is captured.
void Lowering::draw_seeds() {
  constexpr int64_t kLong = 4;  // c10::ScalarType
  for (const auto& [device, seeds] : seeds_) {
    const auto& [tensor, count] = seeds;
    lowered_.definitions[tensor.index].layout->sizes = {count};
    lowered_.events.insert(lowered_.events.begin(), {std::nullopt, static_cast<int>(graph().nodes.size()),
                                                     "it draws the seeds of the random operators"});
    lowered_.graph.nodes.push_back({"aten.randint.low",
                                    {{std::numeric_limits<int64_t>::min()},
                                     {std::numeric_limits<int64_t>::max()},
                                     {Argument::List{{count}}},
                                     {kLong},
                                     {},
                                     {device},
                                     {}},
                                    {tensor}});
  }
}

bool Lowering::can_look_through(ValueId id) const {
  return lowered_[id].kind == Kind::Map && lowered_[id].node > last_mutation_;
}

bool Lowering::has_result(int index) const {
  return index < std::ssize(node().results) && lowered_[node().results[index]].layout.has_value();
}

const Strided& Lowering::result(int index) const { return (*this)[node().results.at(index)]; }

ValueId Lowering::tensor(const Argument& argument) const {
  if (auto reason = why_not_in_kernel(graph().tensor(argument))) decline(*reason);
  const ValueId id = *argument.as<ValueId>();
  if (!lowered_[id].layout) decline("an operand's strides are only known once it exists");
  if ((*this)[id].device != device_) decline("it moves data between devices");
  return id;
}

std::optional<ValueId> Lowering::optional_tensor(int position) const {
  return has(position) ? std::optional(tensor(position)) : std::nullopt;
}

ValueIds Lowering::tensors(int position) const {
  ValueIds ids;
  for (const Argument& each : *argument(position).as<Argument::List>()) ids.push_back(tensor(each));
  return ids;
}

double Lowering::real(int position) const {
  const std::optional<double> value = argument(position).literal();
  if (!value) decline("one of its options changes between calls");
  return *value;
}

int64_t Lowering::integer(int position) const {
  const auto* value = argument(position).as<int64_t>();
  return value != nullptr ? *value : static_cast<int64_t>(real(position));
}

Size Lowering::size(int position) const { return size_in(argument(position)); }

Sizes Lowering::sizes(int position) const {
  const auto* list = argument(position).as<Argument::List>();
  if (list == nullptr) return {size(position)};
  Sizes result;
  for (const Argument& each : *list) result.push_back(size_in(each));
  return result;
}

Shape Lowering::integers(int position, size_t count) const {
  Shape result;
  for (const Size& size : sizes(position)) {
    if (!size.constant()) decline("one of its options changes between calls");
    result.push_back(*size.constant());
  }
  if (result.size() == 1) result.resize(count, result.front());
  return result;
}

int Lowering::dim(int position, int rank) const {
  const int result = wrapped(integer(position), rank);
  if (result < 0 || result >= std::max(rank, 1)) decline("eager refuses its dimension");
  return result;
}

Dims Lowering::dims(int position, int rank) const {
  const Shape given = has(position) ? integers(position) : Shape();
  Dims result;
  for (int dim = 0; dim < rank; ++dim) {
    if (given.empty() || std::ranges::any_of(given, [&](int64_t each) { return wrapped(each, rank) == dim; })) {
      result.push_back(dim);
    }
  }
  return result;
}

ValueId Lowering::add(Definition definition, std::optional<ValueId> id) {
  if (!id) {
    id = lowered_.graph.add_value({});
    lowered_.definitions.emplace_back();
  }
  definition.node = node_;
  if (definition.kind != Kind::View && definition.layout) definition.layout->storage = *id;
  if (definition.kind != Kind::View && definition.kind != Kind::Given) {
    if (definition.layout && definition.layout->count() == 0) decline("its result is empty");
    if (definition.layout && !definition.layout->dense_order()) decline("its result is not dense");
    lowered_.events.push_back({id});
  }
  lowered_.definitions[id->index] = std::move(definition);
  return *id;
}

Strided Lowering::dense(Scalar scalar, Sizes sizes, std::optional<ValueId> like) const {
  Dims order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (like) {
    // Dimensions that are broadcast keep their places.
    const Strided& model = (*this)[*like];
    const auto is_real = [&](int dim) { return model.sizes[dim] != 1 && model.strides[dim] != 0; };
    Dims real;
    std::ranges::copy_if(order, std::back_inserter(real), is_real);
    std::ranges::sort(real, {}, [&](int dim) { return std::pair(-lowered_.estimate(model.strides[dim]), dim); });
    auto next = real.begin();
    for (int& dim : order) dim = is_real(dim) ? *next++ : dim;
  }
  Sizes strides = strides_in_order(sizes, order);
  return {scalar, device_, std::move(sizes), std::move(strides)};
}

ValueId Lowering::map(Scalar scalar, Sizes sizes, Formula formula, std::optional<ValueId> like) {
  return add({.kind = Kind::Map, .layout = dense(scalar, std::move(sizes), like), .formula = std::move(formula)});
}

ValueId Lowering::zip(Scalar math, const ValueIds& operands, Elementwise body, std::optional<Scalar> scalar) {
  const auto formula = [=, body = std::move(body)](Tracer& t, const Indices& at) {
    Exprs elements;
    for (const ValueId id : operands) elements.push_back(convert(math, t.read(id, at)));
    return body(t, elements);
  };
  return map(scalar.value_or(math), (*this)[operands.front()].sizes, formula, operands.front());
}

ValueId Lowering::undefined(Scalar scalar, Sizes sizes, std::optional<ValueId> like) {
  return add(undefined_map(dense(scalar, std::move(sizes), like)));
}

ValueId Lowering::converted(Scalar scalar, ValueId id) {
  return zip(scalar, {id}, [](Tracer&, const Exprs& x) { return x[0]; });
}

ValueId Lowering::reduce(Op combine, ValueId source, const Dims& dims, Nest::Pairing pairing, ValueId partner) {
  if (count_of((*this)[source], dims) == 1) return source;
  if (lowered_[source].kind != Kind::Map) source = converted((*this)[source].scalar, source);
  Sizes sizes = (*this)[source].sizes;
  for (const int dim : dims) sizes[dim] = 1;
  return add({.kind = Kind::Reduce,
              .layout = dense((*this)[source].scalar, sizes, source),
              .source = source,
              .dims = dims,
              .combine = combine,
              .pairing = pairing,
              .partner = partner});
}

ValueId Lowering::scan(Op combine, ValueId source, int dim) {
  if ((*this)[source].rank() == 0 || (*this)[source].sizes[dim] == 1) return source;
  if (combine == Op::Add && is_all_zeros(*this, source)) {
    const Scalar scalar = (*this)[source].scalar;
    return map(scalar, (*this)[source].sizes, [=](Tracer&, const Indices&) { return zero(scalar); });
  }
  const ValueId values = converted((*this)[source].scalar, source);
  return add({.kind = Kind::Scan, .layout = (*this)[values], .source = values, .dims = {dim}, .combine = combine});
}

ValueId Lowering::scatter(ValueId initial, Sizes points, std::optional<Op> combine, UpdateFormula update) {
  if (product_of(points) == 0) return initial;
  return add({.kind = Kind::Scatter,
              .layout = (*this)[initial],
              .source = initial,
              .combine = combine,
              .points = std::move(points),
              .update = std::move(update)});
}

ValueId Lowering::view(ValueId id, Sizes sizes, Sizes strides, const Size& offset) {
  const Strided& base = (*this)[id];
  return add({.kind = Kind::View,
              .layout = Strided{base.scalar, base.device, std::move(sizes), std::move(strides), base.storage,
                                base.offset + offset}});
}

ValueId Lowering::reshape(ValueId id, const Sizes& sizes) {
  const Strided& tensor = (*this)[id];
  if (tensor.sizes == sizes) return id;
  // Each run of dimensions that lies in memory as one is dealt out to the new dimensions.
  Pattern runs;
  for (int dim = 0; dim < tensor.rank(); ++dim) runs.emplace_back(tensor.sizes[dim], tensor.strides[dim]);
  runs = merged(runs);
  Sizes strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    const std::optional<Size> rest = runs.empty() ? std::nullopt : runs.back().first.over(sizes[dim]);
    if (!rest) return view(contiguous(id), sizes, dense(tensor.scalar, sizes, {}).strides);
    strides[dim] = runs.back().second;
    runs.back() = {*rest, runs.back().second * sizes[dim]};
    if (*rest == 1) runs.pop_back();
  }
  return view(id, sizes, strides);
}

ValueId Lowering::expand(ValueId id, const Sizes& sizes) {
  const Strided& tensor = (*this)[id];
  if (tensor.rank() > std::ssize(sizes)) decline("an operand has more dimensions than it is broadcast to");
  Sizes strides(sizes.size() - tensor.sizes.size(), 0);
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.sizes[dim] != 1 && tensor.sizes[dim] != sizes[strides.size()])
      decline("an operand does not provably broadcast");
    strides.push_back(tensor.sizes[dim] == 1 ? 0 : tensor.strides[dim]);
  }
  return view(id, sizes, strides);
}

ValueId Lowering::shared(const std::string& purpose, ValueId id, FunctionRef<ValueId()> derive) {
  const Strided& tensor = (*this)[id];
  for (const Shared& each : shared_) {
    const bool repeats = each.origin.storage == tensor.storage && each.origin.lies_like(tensor);
    if (repeats && each.purpose == purpose && lowered_[each.value].node > last_mutation_) return each.value;
  }
  const ValueId value = derive();
  shared_.push_back({purpose, tensor, value});
  return value;
}

ValueId Lowering::contiguous(ValueId id) {
  return map((*this)[id].scalar, (*this)[id].sizes, [id](Tracer& t, const Indices& at) { return t.read(id, at); });
}

ValueId Lowering::seed() {
  if (!seeds_.contains(device_)) seeds_[device_] = {add({.layout = Strided{Scalar::I64, device_, {1}, {1}}}), 0};
  auto& [tensor, count] = seeds_[device_];
  return view(tensor, {}, {}, count++);
}

void Lowering::define(int index, Formula formula) {
  add({.kind = Kind::Map, .layout = result(index), .formula = std::move(formula)}, node().results[index]);
}

void Lowering::define_undefined(int index) { add(undefined_map(result(index)), node().results[index]); }

void Lowering::define(int index, ValueId value) {
  if (!has_result(index)) return;
  const ValueId shaped = reshape(value, result(index).sizes);
  // What only a kernel of its own can compute is stored anyway, and the result may as well be that memory.
  const Definition& origin = lowered_[(*this)[shaped].storage];
  const bool is_whole = origin.node == node_ && (origin.kind == Kind::Product || origin.kind == Kind::Scatter) &&
                        origin.layout->count() == result(index).count();
  if (is_whole && (*this)[shaped].lies_like(result(index))) return define_view(index, shaped, 0);
  define(index, [shaped](Tracer& t, const Indices& at) { return t.read(shaped, at); });
}

ValueId Lowering::product(Scalar scalar, Sizes sizes, const Product& product) {
  return add({.kind = Kind::Product, .layout = dense(scalar, std::move(sizes), {}), .product = product});
}

ValueId Lowering::copy(ValueId source, Strided layout) {
  const ValueId storage = (*this)[source].storage;
  if (lowered_[storage].is_undefined) return add(undefined_map(layout));
  const bool repeats = (*this)[source].lies_like(layout) && (*this)[storage].lies_like(layout);
  return add({.kind = Kind::Map,
              .layout = std::move(layout),
              .formula = [source](Tracer& t, const Indices& at) { return t.read(source, at); },
              .copy_of = repeats ? std::optional(storage) : std::nullopt});
}

void Lowering::define_scatter(ValueId self, Sizes points, std::optional<Op> combine, UpdateFormula update) {
  Strided layout = result();
  if (combine) layout.scalar = math_type(layout.scalar);
  const ValueId updated = scatter(copy(self, layout), std::move(points), combine, std::move(update));
  if (layout.scalar != result().scalar) return define(0, updated);
  define_view(0, updated, 0);
}

void Lowering::define_attention(const Attention& attention) {
  const ValueId first = attention.results.front();
  add({.kind = Kind::Attention, .layout = (*this)[first], .attention = attention}, first);
  for (const ValueId id : std::span(attention.results).subspan(1)) {
    add({.kind = Kind::Sibling, .layout = (*this)[id], .source = first}, id);
  }
}

void Lowering::define_empty(int index) { define_view(index, node().results.front(), 0); }

void Lowering::define_view(int index, ValueId base, const Size& offset) {
  Strided layout = result(index);
  layout.storage = (*this)[base].storage;
  layout.offset = (*this)[base].offset + offset;
  add({.kind = Kind::View, .layout = std::move(layout)}, node().results[index]);
}

void Lowering::overwrite(ValueId target, ValueId source) {
  const Strided& place = (*this)[target];
  if (lowered_[place.storage].kind != Kind::Given) decline("it changes a tensor that the graph itself computes");
  if (place.count() == 0) return define_view(0, target, 0);
  const Strided layout = dense(place.scalar, place.sizes, target);
  const ValueId origin = (*this)[source].storage;
  ValueId values = origin;
  const bool is_returned = std::ranges::contains(returned_, origin, [&](ValueId id) { return lowered_.storage(id); });
  const bool may_move = lowered_[origin].kind == Kind::Scatter || (lowered_[origin].kind == Kind::Map && !is_returned);
  if (!may_move || !(*this)[source].lies_like(layout) || !(*this)[origin].lies_like(layout)) {
    values = copy(expand(source, place.sizes), layout);
    // Beside the value that it repeats, it can join that one's kernel and be written straight to the target.
    std::vector<Event>& events = lowered_.events;
    const auto earlier = std::find_if(events.rbegin() + 1, events.rend(), [&](const Event& event) {
      return event.value ? *event.value == origin : graph().nodes[event.node].effect == Effect::Mutation;
    });
    if (earlier != events.rend() && earlier->value) std::rotate(earlier.base(), events.end() - 1, events.end());
  }
  const Dims order = layout.dense_order().value();
  Sizes points;
  for (const int dim : order) points.push_back(place.sizes[dim]);
  const auto update = [=, rank = place.sizes.size()](Tracer& t, const Indices& point) {
    Indices at(rank);
    for (size_t i = 0; i < order.size(); ++i) at[order[i]] = point[i];
    return Update{at, t.read(values, at)};
  };
  add({.kind = Kind::Overwrite, .source = values, .points = points, .update = update, .target = target});
  define_view(0, target, 0);
}

bool Lowering::define_insertion(ValueId base, Insertion insertion) {
  // x[1][2] = y inserts y into a copy of x[1], and that into x. Only the inner region changes.
  const Strided& part = (*this)[insertion.part];
  // Under dynamic shapes, x[:, 1] = y also inserts the changed tensor into all of x.
  if (lowered_[part.storage].kind == Kind::Scatter && part.lies_like(result()) && is_only_inserted(tensor(1))) {
    define_view(0, insertion.part, 0);
    return true;
  }
  const auto inner = insertions_.find(part.storage.index);
  if (inner != insertions_.end() && can_look_through(part.storage) &&
      inner->second.base.storage == insertion.base.storage) {
    const Strided& whole = (*this)[part.storage];
    if (without_ones(part).lies_like(without_ones(whole)) &&
        without_ones(inner->second.base).lies_like(without_ones(insertion.region))) {
      insertion = {insertion.base, inner->second.region, inner->second.part};
    }
  }
  insertions_[node().results.front().index] = insertion;
  const ValueId storage = insertion.base.storage;
  const bool is_whole = insertion.base.lies_like(result()) && (*this)[storage].lies_like(result());
  if (!is_whole || (lowered_[storage].kind != Kind::Scatter && !is_overwritten(base))) return false;
  define_scatter(base, insertion.region.sizes, std::nullopt, [=](Tracer& t, const Indices& at) {
    return Update{.value = t.read(insertion.part, at), .offset = offset_of(insertion.region, at)};
  });
  return true;
}

bool Lowering::is_overwritten(ValueId id) const {
  return std::any_of(graph().nodes.begin() + node_, graph().nodes.end(), [&](const Node& later) {
    if (later.op != "aten.copy_.default") return false;
    const ValueIds operands = values_in(later.arguments);
    return operands.size() == 2 && operands[0] == (*this)[id].storage;
  });
}

}  // namespace tile::graph

#include "backend/mlx/pattern.h"

#include <mlx/transforms.h>

#include <algorithm>

namespace qw::mlx {
namespace {

/* What does not depend on the inputs is computed once and kept, unless it could be a copy of a
 * matrix. */
constexpr size_t MAX_KEPT_BYTES = 64 * QW_KIB;

} // namespace

Pattern::Pattern(const Formula &formula, const Arrays &like) : value_count(like.size()) {
    Arrays blanks;
    Places places;
    for (const array &x : like) {
        blanks.emplace_back(x.shape(), x.dtype(), nullptr, Arrays{});
        places[blanks.back().id()] = int(blanks.size() - 1);
    }
    for (const array &x : formula(blanks)) results.push_back(record(x, places));
    mx::eval(constants);
}

int Pattern::record(const array &x, Places &places) {
    if (auto known = places.find(x.id()); known != places.end()) return known->second;
    Node node;
    for (const array &operand : x.inputs()) node.operands.push_back(record(operand, places));
    bool fixed = std::ranges::all_of(node.operands, [](int place) { return place < 0; });
    if (!x.has_primitive() || (fixed && x.nbytes() <= MAX_KEPT_BYTES)) {
        constants.push_back(x);
        return places[x.id()] = ~int(constants.size() - 1);
    }
    node.primitive = x.primitive_ptr();
    for (const array &output : x.outputs()) {
        node.shapes.push_back(output.shape());
        node.types.push_back(output.dtype());
        places[output.id()] = int(value_count++);
    }
    nodes.push_back(std::move(node));
    return places[x.id()];
}

Arrays Pattern::gather(const std::vector<int> &operands, const Arrays &values) const {
    Arrays found;
    found.reserve(operands.size());
    for (int place : operands)
        found.push_back(place < 0 ? constants[size_t(~place)] : values[size_t(place)]);
    return found;
}

Arrays Pattern::operator()(const Arrays &inputs) const {
    Arrays values;
    values.reserve(value_count);
    values.assign(inputs.begin(), inputs.end());
    for (const Node &node : nodes) {
        Arrays operands = gather(node.operands, values);
        if (node.shapes.size() == 1) {
            values.emplace_back(node.shapes[0], node.types[0], node.primitive, std::move(operands));
            continue;
        }
        for (array &x : array::make_arrays(node.shapes, node.types, node.primitive, operands))
            values.push_back(std::move(x));
    }
    return gather(results, values);
}

} // namespace qw::mlx

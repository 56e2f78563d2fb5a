/* pattern.h: a piece of graph that is built once, and then copied for each new input. */
#pragma once
#include <mlx/compile.h>

#include <functional>
#include <unordered_map>

#include "backend/mlx/arrays.h"

namespace qw::mlx {

using Formula = std::function<Arrays(const Arrays &)>;

/* With `compiles`, a formula of elementwise operations becomes one kernel. */
inline Formula elementwise(Arrays (*formula)(const Arrays &), bool compiles) {
    return compiles ? mx::compile(formula, /*shapeless=*/true) : Formula(formula);
}

/* MLX's operations check their arguments, derive shapes and make constants in every call, and its
 * compiled functions look each node up in a table. A copy only allocates the nodes. */
class Pattern {
  public:
    /* `formula` must evaluate nothing. Later inputs must have the shapes and types of `like`. */
    Pattern(const Formula &formula, const Arrays &like);
    Arrays operator()(const Arrays &inputs) const;

  private:
    /* Operands are places among the inputs and then the results so far, or ~place of a constant. */
    struct Node {
        std::shared_ptr<mx::Primitive> primitive;
        std::vector<int> operands;
        std::vector<mx::Shape> shapes;
        std::vector<mx::Dtype> types;
    };
    using Places = std::unordered_map<uintptr_t, int>;

    int record(const array &x, Places &places);
    Arrays gather(const std::vector<int> &operands, const Arrays &values) const;

    std::vector<Node> nodes;
    Arrays constants;
    std::vector<int> results;
    size_t value_count;
};

} // namespace qw::mlx

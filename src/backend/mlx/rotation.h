/* rotation.h: rotary embeddings with a position for each pair of dimensions, as images need. */
#pragma once
#include <cmath>

#include "backend/mlx/arrays.h"

namespace qw::mlx {

/* Dimensions j and j + pairs of a head form pair j. */
class Rotation {
  public:
    /* angle(token, pair) is in radians. */
    template <class Angle>
    Rotation(size_t tokens, size_t pairs, Angle angle)
        : cosines(allocate({int(tokens), int(pairs)}, mx::float32)),
          sines(allocate(cosines.shape(), mx::float32)) {
        float *cosine = cosines.data<float>();
        float *sine = sines.data<float>();
        for (size_t i = 0; i < tokens * pairs; i++) {
            double radians = angle(i / pairs, i % pairs);
            cosine[i] = float(std::cos(radians));
            sine[i] = float(std::sin(radians));
        }
    }

    /* `heads` is [1][head][token][dim], of the last tokens. The result is f32. */
    array operator()(const array &heads) const {
        int pairs = cosines.shape(1);
        int first = cosines.shape(0) - heads.shape(2);
        array c = cut(cosines, 0, first, cosines.shape(0));
        array s = cut(sines, 0, first, sines.shape(0));
        array a = cut(heads, 3, 0, pairs);
        array b = cut(heads, 3, pairs, 2 * pairs);
        Arrays parts = {a * c - b * s, b * c + a * s};
        if (2 * pairs < heads.shape(3)) parts.push_back(cut(heads, 3, 2 * pairs, heads.shape(3)));
        return mx::concatenate(std::move(parts), 3);
    }

  private:
    array cosines, sines; /* [token][pair] */
};

} // namespace qw::mlx

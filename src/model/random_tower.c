/* The vision towers of random:SHAPE. */
#include "model/random.h"

qw_status qw_random_tower(const qw_shape *model, qw_tower_weights **out, qw_error *err) {
    /* Blocks, width, heads and FFN, by the size of the language model. */
    static const qw_tower_shape TINY = {2, 144, 2, 272};
    static const qw_tower_shape SMALL = {12, 768, 12, 3072};
    static const qw_tower_shape MEDIUM = {24, 1024, 16, 4096};
    static const qw_tower_shape LARGE = {27, 1152, 16, 4304};
    qw_tower_shape shape = model->hidden < 1024                      ? TINY
                           : model->hidden == 1024                   ? SMALL
                           : model->hidden < 4096 && !model->experts ? MEDIUM
                                                                     : LARGE;
    shape.hidden = model->hidden;
    shape.table_side = 48;
    for (size_t c = 0; c < 3; c++) shape.mean[c] = shape.deviation[c] = 0.5F;
    return qw_tower_weights_open(&shape, qw_random_source(0), QW_PATCH_CHANNELS_FIRST, out, err);
}

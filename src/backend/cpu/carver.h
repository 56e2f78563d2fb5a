/* carver.h: hands out the parts of one block of memory. Without a block, it only adds up their
 * sizes. */
#pragma once
#include "backend/cpu/cpu.h"

typedef struct {
    char *block;
    size_t used;
} carver;

static inline void *carve(carver *c, size_t count, size_t size) {
    void *part = c->block ? c->block + c->used : NULL;
    c->used += qw_round_up(count * size, 64);
    return part;
}

static inline qw_rows carve_rows(carver *c, size_t rows, size_t width) {
    size_t stride = qw_round_up(width, QW_PAD_FLOATS) + QW_PAD_FLOATS;
    return (qw_rows){carve(c, rows * stride, sizeof(float)), stride};
}

/* nearest.h: the word that was most likely meant, for "did you mean". */
#pragma once
#include "base/buffer.h"

/* Set `typed`, zero the rest, and offer each candidate. */
typedef struct {
    qw_str typed;
    qw_str best; /* Its data is NULL while none is near enough. */
    size_t distance;
} qw_nearest;

void qw_nearest_offer(qw_nearest *nearest, qw_str candidate);

/* summer.h: qw_checksum with seed 0, on a thread of its own, while the caller is still reading or
 * copying what comes next. One thread at a time may use a summer. */
#pragma once
#include "base/hash.h"

typedef struct qw_summer qw_summer;

/* Without `beside`, or if no thread can be had, each piece is summed as it is added. */
qw_summer *qw_summer_begin(bool beside);

/* The piece must stay as it is until a later call has waited for it. This one waits for the pieces
 * before, unless it continues them in memory. */
void qw_summer_add(qw_summer *summer, const void *data, size_t size);
void qw_summer_wait(qw_summer *summer);

/* Waits, and frees the summer. */
qw_digest qw_summer_end(qw_summer *summer);

/* Below this a thread costs more than it saves. */
#define QW_SUMMER_LEAST_BYTES (4 * QW_MIB)

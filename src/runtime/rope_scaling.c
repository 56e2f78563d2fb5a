#include "runtime/rope_scaling.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define YARN "yarn:"

qw_status qw_rope_scaling_parse(const char *text, float *factor, qw_error *err) {
    *factor = text ? 1 : 0;
    if (!text || strcasecmp(text, "none") == 0) return QW_OK;
    char *end = NULL;
    if (strncasecmp(text, YARN, strlen(YARN)) == 0) *factor = strtof(text + strlen(YARN), &end);
    if (end && !*end && *factor >= 1 && *factor <= (float)QW_MAX_YARN_FACTOR) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "--rope-scaling takes none, or yarn with a factor from 1 to %d such as yarn:4; "
                   "not '%.64s'",
                   QW_MAX_YARN_FACTOR, text);
}

qw_status qw_rope_scaling_apply(float factor, qw_shape *shape, qw_error *err) {
    if (factor == 0 || factor == shape->yarn.factor) return QW_OK;
    qw_yarn yarn = shape->yarn;
    yarn.factor = factor;
    yarn.gain = 0; /* The file's belongs to its own factor. */
    qw_status st = qw_shape_set_yarn(shape, yarn, err);
    if (st != QW_OK) qw_error_prefix(err, "--rope-scaling");
    return st;
}

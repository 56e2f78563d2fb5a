/* rope_scaling.h: the value of --rope-scaling. */
#pragma once
#include "model/shape.h"

/* Reads "yarn:FACTOR" or "none", for which *factor is 1. NULL gives 0. */
QW_MUST_USE qw_status qw_rope_scaling_parse(const char *text, float *factor, qw_error *err);

/* Replaces the file's own factor, unless `factor` is 0. */
QW_MUST_USE qw_status qw_rope_scaling_apply(float factor, qw_shape *shape, qw_error *err);

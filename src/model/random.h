/* random.h: seeded random weights at the released shapes, for tests and benchmarks. */
#pragma once
#include "model/shape.h"
#include "model/source.h"

/* The shape called `name`, such as "0.8B" or "tiny", in any case. */
QW_MUST_USE qw_status qw_random_shape(const char *name, qw_shape *out, qw_error *err);

/* Values depend only on the seed and on each tensor's name and size, and fit bf16 exactly.
 * Attention is sharp and some heads forget slowly, so that lost history shows in the logits. */
qw_source *qw_random_source(uint64_t seed);

/* sampling.h: reads sampling settings, and chooses those for requests that give none. */
#pragma once
#include "base/json.h"
#include "engine/engine.h"

/* Other servers take -1 for "no limit" or "off". */
static inline bool qw_means_off(const qw_json *value) {
    return json_object_is_type(value, json_type_int) && json_object_get_int64(value) == -1;
}

/* Replaces the settings that a request or a generation_config.json has, except the seed. */
QW_MUST_USE qw_status qw_sampling_read(const qw_json *object, qw_sampling *sampling, qw_error *err);

/* Every setting is NaN, and top_k is SIZE_MAX. */
extern const qw_sampling QW_SAMPLING_UNSET;

typedef struct {
    qw_sampling thinking, non_thinking;
    qw_sampling raw; /* For a completion without a chat template. */
} qw_sampling_defaults;

/* The model card's settings, overridden by those in the model's files and then by the flags. Both
 * arguments may leave settings unset. */
qw_sampling_defaults qw_sampling_defaults_of(const qw_shape *shape, qw_sampling files,
                                             qw_sampling flags);

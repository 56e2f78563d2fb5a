/* sampling.h: sampling settings from JSON, which a request and a model's generation_config.json
 * spell alike. */
#pragma once
#include "base/json.h"
#include "engine/sampler.h"

/* Other servers take -1 for "no limit" or "off". */
static inline bool qw_means_off(const qw_json *value) {
    return json_object_is_type(value, json_type_int) && json_object_get_int64(value) == -1;
}

/* Replaces the settings that the object has. The seed is not among them. */
QW_MUST_USE qw_status qw_sampling_read(const qw_json *object, qw_sampling *sampling, qw_error *err);

#include "runtime/config.h"

#include <math.h>

#include "base/buffer.h"
#include "base/file.h"

qw_runtime_config qw_runtime_config_default(void) {
    return (qw_runtime_config){
        .cache_max_bytes = 100 * QW_GIB,
        .cache_low_water = 0.8,
        .temperature = (double)NAN,
        .top_p = (double)NAN,
        .min_p = (double)NAN,
        .repetition_penalty = (double)NAN,
        .presence_penalty = (double)NAN,
        .frequency_penalty = (double)NAN,
        .top_k = SIZE_MAX,
    };
}

char *qw_runtime_config_cache_dir(const qw_runtime_config *config) {
    return config->cache_dir ? qw_strdup(config->cache_dir)
                             : qw_user_cache_path("qwarm/checkpoints");
}

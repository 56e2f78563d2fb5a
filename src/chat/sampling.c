#include "chat/sampling.h"

qw_status qw_sampling_read(const qw_json *object, qw_sampling *s, qw_error *err) {
    QW_TRY(qw_json_read_float(object, "temperature", 0, 100, &s->temperature, err));
    QW_TRY(qw_json_read_float(object, "top_p", 0, 1, &s->top_p, err));
    QW_TRY(qw_json_read_float(object, "min_p", 0, 1, &s->min_p, err));
    QW_TRY(qw_json_read_float(object, "presence_penalty", -100, 100, &s->presence_penalty, err));
    QW_TRY(qw_json_read_float(object, "frequency_penalty", -100, 100, &s->frequency_penalty, err));
    QW_TRY(qw_json_read_float(object, "repeat_penalty", 0.01, 100, &s->repetition_penalty, err));
    QW_TRY(
        qw_json_read_float(object, "repetition_penalty", 0.01, 100, &s->repetition_penalty, err));
    if (!qw_means_off(qw_json_get(object, "top_k")))
        return qw_json_read_size(object, "top_k", 0, SIZE_MAX, &s->top_k, err);
    s->top_k = 0;
    return QW_OK;
}

#include "chat/sampling.h"

#include <math.h>

const qw_sampling QW_SAMPLING_UNSET = {.repetition_penalty = NAN,
                                       .presence_penalty = NAN,
                                       .frequency_penalty = NAN,
                                       .temperature = NAN,
                                       .top_k = SIZE_MAX,
                                       .top_p = NAN,
                                       .min_p = NAN};

/* From Qwen's model cards. Of their two rows for thinking, this is the one for code. */
static const qw_sampling THINKING = {
    .repetition_penalty = 1, .temperature = 0.6F, .top_k = 20, .top_p = 0.95F};
static const qw_sampling NON_THINKING = {.repetition_penalty = 1,
                                         .presence_penalty = 1.5F,
                                         .temperature = 0.7F,
                                         .top_k = 20,
                                         .top_p = 0.8F};
static const qw_sampling SMALL_NON_THINKING = {
    .repetition_penalty = 1, .presence_penalty = 2, .temperature = 1, .top_k = 20, .top_p = 1};

static const qw_sampling OTHER_FAMILY = {.repetition_penalty = 1, .temperature = 0.6F, .top_p = 1};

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

static float either(float preferred, float fallback) {
    return isnan(preferred) ? fallback : preferred;
}

static qw_sampling override(qw_sampling base, qw_sampling with) {
    return (qw_sampling){
        .repetition_penalty = either(with.repetition_penalty, base.repetition_penalty),
        .presence_penalty = either(with.presence_penalty, base.presence_penalty),
        .frequency_penalty = either(with.frequency_penalty, base.frequency_penalty),
        .temperature = either(with.temperature, base.temperature),
        .top_k = with.top_k == SIZE_MAX ? base.top_k : with.top_k,
        .top_p = either(with.top_p, base.top_p),
        .min_p = either(with.min_p, base.min_p),
    };
}

/* The 0.8B and 2B models, whose cards have a row of their own. */
static bool is_small(const qw_shape *shape) {
    return !shape->experts && shape->layers == 24 && shape->hidden <= 2048;
}

static bool states_row(qw_sampling files, qw_sampling row) {
    qw_sampling s = override(row, files);
    return s.temperature == row.temperature && s.top_p == row.top_p && s.top_k == row.top_k;
}

/* Files hold one set of settings. Qwen's own repeat a row of the card, and so apply to that row's
 * mode alone. Any others were chosen by whoever tuned the model, and apply to both. */
qw_sampling_defaults qw_sampling_defaults_of(const qw_shape *shape, qw_sampling files,
                                             qw_sampling flags) {
    if (shape->family != QW_FAMILY_QWEN) {
        qw_sampling all = override(override(OTHER_FAMILY, files), flags);
        return (qw_sampling_defaults){all, all, all};
    }
    qw_sampling general = THINKING;
    general.temperature = 1;
    bool for_thinking = states_row(files, THINKING) || states_row(files, general);
    bool for_non_thinking =
        !for_thinking && (states_row(files, NON_THINKING) || states_row(files, SMALL_NON_THINKING));
    qw_sampling thinking = shape->stream_rank ? general : THINKING; /* Qwen4 has one row for it. */
    qw_sampling non_thinking = is_small(shape) ? SMALL_NON_THINKING : NON_THINKING;
    return (qw_sampling_defaults){
        .thinking = override(for_non_thinking ? thinking : override(thinking, files), flags),
        .non_thinking =
            override(for_thinking ? non_thinking : override(non_thinking, files), flags),
        .raw = override(override(thinking, files), flags),
    };
}

/* llama.cpp's /infill and /completion, which editors use for autocomplete. They differ only in how
 * the prompt is given. */
#include <stdlib.h>

#include "api/protocols/bare_prompt.h"
#include "api/protocols/fields.h"
#include "api/protocols/generation_settings.h"
#include "api/protocols/handlers.h"
#include "api/protocols/openai.h"
#include "api/protocols/sse.h"
#include "base/python_json.h"

enum { MAX_RESPONSE_FIELDS = 64, MAX_FILES = 1024 };

typedef struct {
    qw_bare_prompt prompt;
    const qw_json *response_fields; /* Paths such as "timings/prompt_n"; NULL for all fields. */
} completion;

/* --- Reading the request --- */

static qw_status read_response_fields(qw_generation_request *request, const qw_json *fields,
                                      qw_error *err) {
    completion *state = request->state;
    size_t count = qw_json_length(fields);
    bool valid = (!fields || qw_json_is_array(fields)) && count <= MAX_RESPONSE_FIELDS;
    for (size_t i = 0; i < count && valid; i++) valid = qw_json_is_string(qw_json_at(fields, i));
    if (!valid)
        return QW_FAIL(err, QW_INVALID, "'response_fields' must be a list of at most %d strings",
                       MAX_RESPONSE_FIELDS);
    if (count > 0) state->response_fields = qw_keep_json(request, fields);
    return QW_OK;
}

static qw_status read_settings(qw_generation_request *request, const qw_json *body, qw_error *err) {
    qw_line_rules *rules = &request->generation.line_rules;
    float milliseconds = 0;
    QW_TRY(qw_read_completion_settings(request, body, SIZE_MAX, err));
    QW_TRY(qw_json_read_size(body, "n_indent", 0, SIZE_MAX, &rules->min_indent, err));
    QW_TRY(qw_json_read_float(body, "t_max_predict_ms", -1, 1e12, &milliseconds, err));
    rules->seconds = (double)milliseconds / 1000;
    return read_response_fields(request, qw_json_get(body, "response_fields"), err);
}

static qw_status read_completion(qw_generation_request *request, const qw_json *body,
                                 qw_error *err) {
    completion *state = request->state;
    QW_TRY(read_settings(request, body, err));
    return qw_read_bare_prompt(request, qw_json_get(body, "prompt"),
                               qw_chat_token_limit(request->runtime->chat), &state->prompt, err);
}

static qw_status read_file(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_fim_input *input = context;
    qw_fim_file file = {0};
    if (index == MAX_FILES)
        return QW_FAIL(err, QW_INVALID, "there may be at most %d files", MAX_FILES);
    QW_TRY(qw_json_read_text(json, "filename", &file.path, err));
    QW_TRY(qw_json_read_text(json, "text", &file.text, err));
    if (!file.text.data) return QW_FAIL(err, QW_INVALID, "'text' is missing");
    QW_PUSH(&input->files, file);
    return QW_OK;
}

/* `input_prefix` has the lines above the cursor's, and `prompt` the start of that one. */
static qw_status read_infill(qw_generation_request *request, const qw_json *body, qw_error *err) {
    completion *state = request->state;
    qw_fim_input input = {.suffix = QW_STR("")};
    qw_str above = {0};
    qw_str line = QW_STR("");
    QW_TRY(read_settings(request, body, err));
    QW_TRY(qw_json_read_text(body, "input_prefix", &above, err));
    QW_TRY(qw_json_read_text(body, "input_suffix", &input.suffix, err));
    QW_TRY(qw_json_read_text(body, "prompt", &line, err));
    if (!above.data) return QW_FAIL(err, QW_INVALID, "'input_prefix' is missing");
    qw_buf prefix = {0};
    qw_buf_append(&prefix, qw_fim_anchor_window(above));
    qw_buf_append(&prefix, line);
    input.prefix = qw_buf_str(&prefix);
    qw_status st = qw_read_each(body, "input_extra", read_file, &input, err);
    if (st == QW_OK)
        st = qw_read_fim_prompt(request, &input, qw_chat_token_limit(request->runtime->chat),
                                &state->prompt, err);
    free(input.files.items);
    qw_buf_free(&prefix);
    return st;
}

static qw_status start_turn(qw_generation_request *request, qw_turn **out, qw_error *err) {
    const completion *state = request->state;
    return qw_start_bare_turn(request, &state->prompt, out, err);
}

/* --- Writing the answer --- */

static void put_chunk(qw_generation_request *request, qw_str text) {
    qw_sse_begin(&request->out, NULL);
    qw_json_put_size(&request->out, "index", 0);
    qw_json_put_text(&request->out, "content", text);
    qw_json_put_bool(&request->out, "stop", false);
    qw_sse_end(&request->out);
}

static void add_to_item(qw_generation_request *request, const qw_item *item, qw_str text) {
    put_chunk(request, text);
}

static void keep_alive(qw_generation_request *request) {
    put_chunk(request, QW_STR(""));
}

static void fail(qw_generation_request *request, qw_failure failure) {
    qw_sse_put_failure(&request->out, QW_OPENAI, failure);
}

static void put_result(const qw_generation_request *request, qw_buf *out) {
    const completion *state = request->state;
    const qw_reply *reply = &request->turn->reply;
    const qw_outcome *outcome = &request->turn->outcome;
    bool by_word = reply->finish == QW_FINISH_STOP_STRING;
    qw_buf text = {0};
    if (!request->stream) qw_reply_join(reply, QW_ITEM_TEXT, &text);
    qw_json_put_string(out, "id", request->id);
    qw_json_put_string(out, "model", request->runtime->model_name);
    qw_json_put_size(out, "index", 0);
    qw_json_put_text(out, "content", qw_buf_str(&text));
    qw_json_put_bool(out, "stop", true);
    qw_json_put_string(out, "stop_type",
                       by_word                             ? "word"
                       : reply->finish == QW_FINISH_LENGTH ? "limit"
                                                           : "eos");
    qw_json_put_text(out, "stopping_word", by_word ? reply->stop_string : QW_STR(""));
    qw_json_put_size(out, "tokens_evaluated", outcome->prompt_tokens);
    qw_json_put_size(out, "tokens_predicted", outcome->generated_tokens);
    qw_json_put_size(out, "tokens_cached", outcome->cached_tokens);
    qw_json_put_bool(out, "truncated", state->prompt.dropped_files);
    qw_openai_put_timings(out, outcome);
    qw_buf_free(&text);
}

/* Each path is the key of its value. One that leads to nothing is left out. */
static void put_chosen_fields(qw_generation_request *request, const qw_json *paths) {
    qw_buf text = {0};
    qw_json_begin_object(&text, NULL);
    put_result(request, &text);
    qw_json_end_object(&text);
    qw_json *result = json_tokener_parse(text.data);
    for (size_t i = 0; i < qw_json_length(paths); i++) {
        qw_str path = qw_json_text(qw_json_at(paths, i));
        qw_json *value = NULL;
        if (json_pointer_getf(result, &value, "/%s", path.data) != 0) continue;
        qw_json_put_key(&request->out, path);
        qw_python_dumps(&request->out, value);
    }
    qw_json_free(result);
    qw_buf_free(&text);
}

static void finish(qw_generation_request *request) {
    const completion *state = request->state;
    if (request->stream)
        qw_sse_begin(&request->out, NULL);
    else
        qw_json_begin_object(&request->out, NULL);
    if (state->response_fields)
        put_chosen_fields(request, state->response_fields);
    else
        put_result(request, &request->out);
    (request->stream ? qw_sse_end : qw_json_end_object)(&request->out);
}

static void free_completion(void *state) {
    free(((completion *)state)->prompt.tokens.items);
}

#define PROTOCOL(prefix, reader)                                                                   \
    {                                                                                              \
        .dialect = QW_OPENAI, .id_prefix = (prefix), .state_bytes = sizeof(completion),            \
        .free_state = free_completion, .read = (reader), .start_turn = start_turn,                 \
        .add_to_item = add_to_item, .keep_alive = keep_alive, .fail = fail, .finish = finish,      \
    }

qw_status qw_route_llama_completion(qw_http_call *call, qw_error *err) {
    static const qw_protocol COMPLETION = PROTOCOL("cmpl-", read_completion);
    return qw_generation_request_start(call, &COMPLETION, err);
}

qw_status qw_route_infill(qw_http_call *call, qw_error *err) {
    static const qw_protocol INFILL = PROTOCOL("infill-", read_infill);
    return qw_generation_request_start(call, &INFILL, err);
}

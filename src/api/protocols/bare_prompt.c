#include "api/protocols/bare_prompt.h"

#include "api/protocols/fields.h"

/* Counts the prompt's memory. A prompt beyond the context gets the error that names the context, in
 * place of `st`. */
static qw_status admit(qw_generation_request *request, const qw_bare_prompt *prompt, qw_status st,
                       qw_error *err) {
    const qw_budget *budget = qw_engine_budget(request->runtime->engine);
    const qw_tokens *tokens = &prompt->tokens;
    /* The tokens are held here, by the turn and by the engine. */
    qw_count_state_bytes(request, sizeof *prompt + 3 * tokens->capacity * sizeof(qw_token));
    return tokens->count >= budget->context ? qw_budget_admit(budget, tokens->count, 0, err) : st;
}

qw_status qw_read_bare_prompt(qw_generation_request *request, const qw_json *json,
                              size_t max_tokens, qw_bare_prompt *out, qw_error *err) {
    const qw_runtime *runtime = request->runtime;
    qw_status st = qw_read_token_ids(runtime->tokenizer, json, &out->tokens, err);
    out->is_ids = !qw_json_is_string(json);
    if (!out->is_ids) {
        QW_TRY(qw_chat_check_size(runtime->chat, qw_json_text(json).size, err));
        out->text = qw_keep_text(request, qw_json_text(json));
        qw_encoding how = {.parse_control = true, .max_tokens = max_tokens};
        st = qw_tokenizer_encode(runtime->tokenizer, out->text, how, &out->tokens, err);
    }
    if (st == QW_INVALID) qw_error_prefix(err, "'prompt'");
    if (st == QW_OK && out->tokens.count == 0)
        return QW_FAIL(err, QW_INVALID,
                       "'prompt' must be text or token ids, or a list of either, and not empty");
    return admit(request, out, st, err);
}

qw_status qw_read_fim_prompt(qw_generation_request *request, const qw_fim_input *input,
                             size_t max_tokens, qw_bare_prompt *out, qw_error *err) {
    const qw_runtime *runtime = request->runtime;
    size_t bytes = input->prefix.size + input->suffix.size;
    for (size_t i = 0; i < input->files.count; i++)
        bytes += input->files.items[i].path.size + input->files.items[i].text.size;
    QW_TRY(qw_chat_check_size(runtime->chat, bytes, err));
    size_t context = qw_chat_context(runtime->chat);
    size_t reply_tokens = qw_max(1, qw_min(request->generation.max_tokens, context / 4));
    qw_fim_limits limits = {max_tokens, context - reply_tokens};
    qw_status st =
        qw_fim_encode(runtime->tokenizer, input, limits, &out->tokens, &out->dropped_files, err);
    return admit(request, out, st, err);
}

qw_status qw_start_bare_turn(qw_generation_request *request, const qw_bare_prompt *prompt,
                             qw_turn **out, qw_error *err) {
    return qw_turn_start_raw(request->runtime->chat, &prompt->tokens, prompt->is_ids,
                             &request->generation, request->id, out, err);
}

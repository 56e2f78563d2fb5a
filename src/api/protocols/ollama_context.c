#include "api/protocols/ollama_context.h"

#include <stdlib.h>

#include "api/protocols/fields.h"
#include "base/utf8.h"

/* `tokens` are a role and a text. Returns false if they are not. */
static bool add_message(qw_generation_request *request, const qw_token *tokens, size_t count,
                        bool keeps_system) {
    qw_conversation *c = &request->conversation;
    if (count == 0 || tokens[0] > QW_ASSISTANT) return false;
    qw_buf text = {0};
    qw_tokenizer_decode(request->runtime->tokenizer, tokens + 1, count - 1, &text);
    bool valid = qw_utf8_valid_prefix(qw_buf_str(&text)) == text.size;
    if (valid && (tokens[0] != QW_SYSTEM || keeps_system))
        qw_conversation_add(c, (qw_role)tokens[0], c->messages.count,
                            qw_keep_buffer(request, &text));
    qw_buf_free(&text);
    return valid;
}

qw_status qw_ollama_read_context(qw_generation_request *request, const qw_json *context,
                                 qw_error *err) {
    const qw_runtime *runtime = request->runtime;
    qw_token end_of_turn = qw_chat_controls(runtime->chat)->end_of_turn;
    bool keeps_system = request->conversation.messages.count == 0;
    if (qw_json_length(context) >= qw_chat_context(runtime->chat))
        return qw_budget_admit(qw_engine_budget(runtime->engine), qw_json_length(context), 0, err);
    qw_tokens tokens = {0};
    bool valid = (!context || qw_json_is_array(context)) &&
                 qw_read_token_ids(runtime->tokenizer, context, &tokens, err) == QW_OK;
    size_t start = 0;
    for (size_t i = 1; i < tokens.count && valid; i++) {
        if (i == start || tokens.items[i] != end_of_turn) continue;
        valid = add_message(request, tokens.items + start, i - start, keeps_system);
        start = i + 1;
    }
    free(tokens.items);
    if (valid && start == tokens.count) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "'context' is not from an earlier answer of this model");
}

static void put_message(qw_generation_request *request, qw_role role, qw_str text) {
    const qw_runtime *runtime = request->runtime;
    qw_tokens tokens = {0};
    qw_error ignored; /* Text that fitted in the context is within the tokenizer's limits. */
    QW_PUSH(&tokens, (qw_token)role);
    qw_encoding how = {.verbatim = true, .max_tokens = SIZE_MAX};
    qw_status st = qw_tokenizer_encode(runtime->tokenizer, text, how, &tokens, &ignored);
    QW_PUSH(&tokens, qw_chat_controls(runtime->chat)->end_of_turn);
    for (size_t i = 0; i < tokens.count && st == QW_OK; i++)
        qw_json_put_size(&request->out, NULL, (size_t)tokens.items[i]);
    free(tokens.items);
}

void qw_ollama_put_context(qw_generation_request *request) {
    const qw_conversation *c = &request->conversation;
    qw_buf answer = {0};
    qw_reply_join(&request->turn->reply, QW_ITEM_TEXT, &answer);
    qw_json_begin_array(&request->out, "context");
    for (size_t i = 0; i < c->messages.count; i++)
        put_message(request, c->messages.items[i].role, c->messages.items[i].text);
    put_message(request, QW_ASSISTANT, qw_buf_str(&answer));
    qw_json_end_array(&request->out);
    qw_buf_free(&answer);
}

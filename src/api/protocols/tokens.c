/* The tokenizer's routes, under llama.cpp's names and those that lm-evaluation-harness uses. */
#include <stdlib.h>

#include "api/protocols/fields.h"
#include "api/protocols/handlers.h"
#include "base/utf8.h"

static void put_token_with_piece(qw_buf *out, const qw_tokenizer *tokenizer, qw_token token) {
    qw_str piece = qw_vocab_piece(&tokenizer->vocab, token);
    qw_json_begin_object(out, NULL);
    qw_json_put_size(out, "id", (size_t)token);
    if (qw_utf8_valid_prefix(piece) == piece.size)
        qw_json_put_text(out, "piece", piece);
    else
        qw_json_put_bytes(out, "piece", piece);
    qw_json_end_object(out);
}

static void put_tokens(qw_buf *out, const qw_tokenizer *tokenizer, const qw_tokens *tokens,
                       bool with_pieces) {
    qw_json_begin_object(out, NULL);
    qw_json_begin_array(out, "tokens");
    for (size_t i = 0; i < tokens->count; i++) {
        if (with_pieces)
            put_token_with_piece(out, tokenizer, tokens->items[i]);
        else
            qw_json_put_size(out, NULL, (size_t)tokens->items[i]);
    }
    qw_json_end_array(out);
    qw_json_end_object(out);
}

qw_status qw_route_tokenize(qw_http_call *call, qw_error *err) {
    const qw_chat *chat = call->runtime->chat;
    qw_str text = {0};
    qw_encoding how = {.parse_control = true, .max_tokens = qw_chat_token_limit(chat)};
    bool with_pieces = false;
    QW_TRY(qw_json_read_text(call->body, "prompt", &text, err));
    QW_TRY(qw_json_read_text(call->body, "content", &text, err));
    QW_TRY(qw_json_read_bool(call->body, "parse_special", &how.parse_control, err));
    QW_TRY(qw_json_read_bool(call->body, "with_pieces", &with_pieces, err));
    if (!text.data) return QW_FAIL(err, QW_INVALID, "'content' is missing");
    QW_TRY(qw_chat_check_size(chat, text.size, err));
    qw_tokens tokens = {0};
    qw_status st = qw_tokenizer_encode(call->runtime->tokenizer, text, how, &tokens, err);
    if (st == QW_OK) put_tokens(&call->out, call->runtime->tokenizer, &tokens, with_pieces);
    free(tokens.items);
    return st;
}

qw_status qw_route_detokenize(qw_http_call *call, qw_error *err) {
    const qw_tokenizer *tokenizer = call->runtime->tokenizer;
    const qw_json *ids = qw_json_get(call->body, "tokens");
    if (!qw_json_is_array(ids))
        return QW_FAIL(err, QW_INVALID, "'tokens' must be a list of token ids");
    qw_tokens tokens = {0};
    qw_buf text = {0};
    qw_status st = qw_read_token_ids(tokenizer, ids, &tokens, err);
    if (st != QW_OK) qw_error_prefix(err, "'tokens'");
    qw_tokenizer_decode(tokenizer, tokens.items, tokens.count, &text);
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_text(&call->out, "content", qw_buf_str(&text));
    qw_json_put_text(&call->out, "prompt", qw_buf_str(&text));
    qw_json_end_object(&call->out);
    qw_buf_free(&text);
    free(tokens.items);
    return st;
}

qw_status qw_route_tokenizer_info(qw_http_call *call, qw_error *err) {
    const qw_chat *chat = call->runtime->chat;
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_null(&call->out, "bos_token");
    qw_json_put_text(
        &call->out, "eos_token",
        qw_vocab_piece(&call->runtime->tokenizer->vocab, qw_chat_controls(chat)->end_of_turn));
    qw_json_end_object(&call->out);
    return QW_OK;
}

/* The tokenizer's routes, under llama.cpp's names and those that lm-evaluation-harness uses. */
#include <stdlib.h>

#include "api/protocols/fields.h"
#include "base/utf8.h"

static void put_tokens(qw_buf *out, const qw_tokenizer *tokenizer, const qw_tokens *tokens,
                       bool with_pieces) {
    qw_buf_puts(out, "{\"tokens\":[");
    for (size_t i = 0; i < tokens->count; i++) {
        qw_buf_printf(out, with_pieces ? "%s{\"id\":%d,\"piece\":" : "%s%d", i ? "," : "",
                      tokens->items[i]);
        if (!with_pieces) continue;
        qw_str piece = qw_vocab_piece(&tokenizer->vocab, tokens->items[i]);
        if (qw_utf8_valid_prefix(piece) == piece.size)
            qw_json_quote(out, piece);
        else
            qw_json_list_bytes(out, piece);
        qw_buf_putc(out, '}');
    }
    qw_buf_puts(out, "]}");
}

qw_status qw_route_tokenize(qw_http_call *call, qw_error *err) {
    const qw_chat *chat = call->service->chat;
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
    qw_status st = qw_tokenizer_encode(chat->config.tokenizer, text, how, &tokens, err);
    if (st == QW_OK) put_tokens(&call->out, chat->config.tokenizer, &tokens, with_pieces);
    free(tokens.items);
    return st;
}

qw_status qw_route_detokenize(qw_http_call *call, qw_error *err) {
    const qw_tokenizer *tokenizer = call->service->chat->config.tokenizer;
    const qw_json *ids = qw_json_get(call->body, "tokens");
    if (!qw_json_is_array(ids))
        return QW_FAIL(err, QW_INVALID, "'tokens' must be a list of token ids");
    qw_tokens tokens = {0};
    qw_buf text = {0};
    qw_status st = qw_read_token_ids(tokenizer, ids, &tokens, err);
    if (st != QW_OK) qw_error_prefix(err, "'tokens'");
    qw_tokenizer_decode(tokenizer, tokens.items, tokens.count, &text);
    qw_buf_puts(&call->out, "{\"content\":");
    qw_json_quote(&call->out, qw_buf_str(&text));
    qw_json_put_text(&call->out, "prompt", qw_buf_str(&text));
    qw_buf_putc(&call->out, '}');
    qw_buf_free(&text);
    free(tokens.items);
    return st;
}

qw_status qw_route_tokenizer_info(qw_http_call *call, qw_error *err) {
    const qw_chat *chat = call->service->chat;
    qw_buf_puts(&call->out, "{\"bos_token\":null");
    qw_json_put_text(&call->out, "eos_token",
                     qw_vocab_piece(&chat->config.tokenizer->vocab, chat->end_of_turn));
    qw_buf_putc(&call->out, '}');
    return QW_OK;
}

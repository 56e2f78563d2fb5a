#include "prompt/fim.h"

#include <stdlib.h>

enum {
    /* The save point stands at least this far before the cursor, so that it outlasts deleting and
     * retokenizing. It moves in steps, so that most keystrokes need no new snapshot. */
    CURSOR_MARGIN_TOKENS = 64,
    SAVE_STEP_TOKENS = 128,

    WINDOW_LINES = 256, /* The default of llama.vim and llama.vscode. */
    ANCHOR_CHOICES = 64,
    ANCHOR_HASH_BYTES = 96, /* Longer than most lines, since many lines are alike. */
};

qw_fim_tokens qw_fim_tokens_of(const qw_tokenizer *tokenizer) {
    return (qw_fim_tokens){
        .prefix = qw_tokenizer_control(tokenizer, "<|fim_prefix|>"),
        .suffix = qw_tokenizer_control(tokenizer, "<|fim_suffix|>"),
        .middle = qw_tokenizer_control(tokenizer, "<|fim_middle|>"),
        .pad = qw_tokenizer_control(tokenizer, "<|fim_pad|>"),
        .repo_name = qw_tokenizer_control(tokenizer, "<|repo_name|>"),
        .file_sep = qw_tokenizer_control(tokenizer, "<|file_sep|>"),
    };
}

bool qw_fim_is_supported(const qw_tokenizer *tokenizer) {
    qw_fim_tokens fim = qw_fim_tokens_of(tokenizer);
    return fim.prefix != QW_NO_TOKEN && fim.suffix != QW_NO_TOKEN && fim.middle != QW_NO_TOKEN;
}

bool qw_fim_ends_at(const qw_fim_tokens *fim, qw_token token) {
    return token == fim->prefix || token == fim->suffix || token == fim->middle ||
           token == fim->pad || token == fim->repo_name || token == fim->file_sep;
}

typedef struct {
    const qw_tokenizer *tokenizer;
    qw_fim_tokens fim;
    size_t max_tokens;
    qw_error *err;
} encoder;

static qw_status put_section(const encoder *e, qw_token control, qw_str text, qw_tokens *out) {
    if (control != QW_NO_TOKEN) QW_PUSH(out, control);
    return qw_tokenizer_encode(e->tokenizer, text, (qw_encoding){.max_tokens = e->max_tokens}, out,
                               e->err);
}

static qw_status put_file(const encoder *e, qw_fim_file file, qw_tokens *out) {
    qw_buf text = {0};
    qw_buf_append(&text, file.path.size > 0 ? file.path : QW_STR("file"));
    qw_buf_putc(&text, '\n');
    qw_buf_append(&text, file.text);
    qw_status st = put_section(e, e->fim.file_sep, qw_buf_str(&text), out);
    qw_buf_free(&text);
    return st;
}

/* Encodes files from the newest back while they fit in `room` tokens, and appends them to `out` in
 * their own order. Returns how many there are. */
static size_t put_newest_files(encoder e, const qw_fim_input *input, size_t room, qw_tokens *out) {
    qw_tokens newest_first = {0};
    QW_ARRAY(size_t) ends = {0};
    QW_PUSH(&ends, 0);
    e.max_tokens = room;
    for (size_t i = input->files.count; i > 0; i--) {
        if (put_file(&e, input->files.items[i - 1], &newest_first) != QW_OK) break;
        QW_PUSH(&ends, newest_first.count);
    }
    for (size_t i = ends.count - 1; i > 0; i--)
        qw_tokens_append(out, newest_first.items + ends.items[i - 1],
                         ends.items[i] - ends.items[i - 1]);
    free(newest_first.items);
    free(ends.items);
    return ends.count - 1;
}

qw_status qw_fim_encode(const qw_tokenizer *tokenizer, const qw_fim_input *input,
                        qw_fim_limits limits, qw_tokens *out, bool *dropped_files, qw_error *err) {
    *dropped_files = false;
    if (!qw_fim_is_supported(tokenizer))
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "this model cannot fill in the middle: its tokenizer lacks <|fim_prefix|>, "
                       "<|fim_suffix|> or <|fim_middle|>");
    encoder e = {tokenizer, qw_fim_tokens_of(tokenizer), limits.max_tokens, err};
    bool has_files = input->files.count > 0;
    qw_tokens current = {0};
    qw_status st = QW_OK;
    if (has_files) st = put_section(&e, e.fim.repo_name, QW_STR("project\n"), out);
    if (has_files && st == QW_OK) st = put_file(&e, (qw_fim_file){0}, &current);
    if (st == QW_OK) st = put_section(&e, e.fim.prefix, input->prefix, &current);
    if (st == QW_OK) st = put_section(&e, e.fim.suffix, input->suffix, &current);
    QW_PUSH(&current, e.fim.middle);
    size_t room = limits.wanted_tokens - qw_min(limits.wanted_tokens, out->count + current.count);
    if (st == QW_OK) *dropped_files = put_newest_files(e, input, room, out) < input->files.count;
    qw_tokens_append(out, current.items, current.count);
    free(current.items);
    return st;
}

qw_str qw_fim_anchor_window(qw_str whole_lines) {
    qw_str anchored = whole_lines;
    uint64_t least = UINT64_MAX;
    size_t lines = 0;
    qw_str rest = whole_lines;
    for (size_t end = 0; (end = qw_str_find(rest, QW_STR("\n"))) != QW_NOWHERE; lines++) {
        if (lines == WINDOW_LINES) return whole_lines;
        uint64_t hash = qw_checksum(rest.data, qw_min(rest.size, ANCHOR_HASH_BYTES), 0).words[0];
        if (lines < ANCHOR_CHOICES && hash < least) {
            least = hash;
            anchored = rest;
        }
        rest = qw_str_from(rest, end + 1);
    }
    return lines == WINDOW_LINES ? anchored : whole_lines;
}

/* The last position of the token before `end`, or QW_NOWHERE. */
static size_t find_before(const qw_tokens *tokens, qw_token token, size_t end) {
    for (size_t i = end; i > 0 && end != QW_NOWHERE; i--)
        if (tokens->items[i - 1] == token) return i - 1;
    return QW_NOWHERE;
}

bool qw_fim_place_save_points(const qw_fim_tokens *fim, qw_prompt *prompt) {
    const qw_tokens *tokens = &prompt->tokens;
    if (tokens->items[tokens->count - 1] != fim->middle) return false;
    size_t cursor = find_before(tokens, fim->suffix, tokens->count);
    size_t start = find_before(tokens, fim->prefix, cursor);
    if (start == QW_NOWHERE) return false;
    size_t settled = cursor - start - qw_min(cursor - start, CURSOR_MARGIN_TOKENS);
    size_t undo = start + settled / SAVE_STEP_TOKENS * SAVE_STEP_TOKENS;
    prompt->save_points.count = 0;
    if (start > 0) QW_PUSH(&prompt->save_points, (qw_save_point){{0, start}, QW_SAVE_SYSTEM});
    QW_PUSH(&prompt->save_points, (qw_save_point){{0, undo}, QW_SAVE_UNDO});
    return true;
}

#include "prompt/prompt.h"

#include <stdlib.h>

void qw_prompt_free(qw_prompt *p) {
    qw_buf_free(&p->text);
    free(p->runs.items);
    free(p->save_points.items);
    free(p->regions.items);
    free(p->tokens.items);
    free(p->images.items);
    *p = (qw_prompt){.tokenizer = p->tokenizer, .epoch = p->epoch};
}

static qw_place here(const qw_prompt *p) {
    return (qw_place){p->text.size, 0};
}

void qw_prompt_put_text(qw_prompt *p, qw_str text) {
    qw_buf_append(&p->text, text);
}

void qw_prompt_put_generated(qw_prompt *p, qw_str text) {
    qw_buf_append(&p->text, text);
    p->in_generated = true;
}

void qw_prompt_put_control(qw_prompt *p, qw_token control) {
    QW_PUSH(&p->runs, (qw_text_run){here(p), control, p->in_generated});
    p->in_generated = false;
    if (control != QW_NO_TOKEN) qw_tokenizer_decode(p->tokenizer, &control, 1, &p->text);
}

void qw_prompt_put_break(qw_prompt *p) {
    qw_prompt_put_control(p, QW_NO_TOKEN);
}

void qw_prompt_put_markup(qw_prompt *p, const char *markup) {
    for (qw_str rest = qw_str_of(markup); rest.size > 0;) {
        qw_token control = QW_NO_TOKEN;
        size_t at = qw_tokenizer_find_control(p->tokenizer, rest, &control);
        qw_prompt_put_text(p, qw_str_slice(rest, 0, qw_min(at, rest.size)));
        if (at == QW_NOWHERE) return;
        qw_prompt_put_control(p, control);
        rest = qw_str_from(rest, at + qw_vocab_piece(&p->tokenizer->vocab, control).size);
    }
}

/* The tokenizer of random weights has none of these tokens, and its namespace depends on that. */
static void put_vision_token(qw_prompt *p, const char *name) {
    qw_token token = qw_tokenizer_control(p->tokenizer, name);
    if (token == QW_NO_TOKEN) token = qw_tokenizer_control(p->tokenizer, "<|im_start|>");
    qw_prompt_put_control(p, token);
}

static void put_image(qw_prompt *p, const qw_image_part *image) {
    if (image->note.data) {
        qw_prompt_put_text(p, image->note);
        return;
    }
    put_vision_token(p, QW_VISION_START);
    put_vision_token(p, QW_IMAGE_PAD);
    p->runs.items[p->runs.count - 1].image = image;
    put_vision_token(p, QW_VISION_END);
}

void qw_prompt_put_content(qw_prompt *p, const qw_message *m, qw_str text) {
    for (const qw_image_part *image = m->images; image && text.size > 0; image = image->next) {
        const char *mark = m->text.data + image->offset;
        if (mark < text.data || mark >= text.data + text.size) continue;
        size_t before = (size_t)(mark - text.data);
        qw_prompt_put_text(p, qw_str_slice(text, 0, before));
        put_image(p, image);
        text = qw_str_from(text, before + strlen(QW_IMAGE_MARK));
    }
    qw_prompt_put_text(p, text);
}

void qw_prompt_mark(qw_prompt *p, qw_save_kind kind) {
    QW_PUSH(&p->save_points, (qw_save_point){here(p), kind});
}

void qw_prompt_begin_region(qw_prompt *p, size_t message) {
    QW_PUSH(&p->regions, (qw_region){here(p), message});
}

void qw_prompt_set_tokens(qw_prompt *p, const qw_tokens *tokens) {
    qw_tokens_append(&p->tokens, tokens->items, tokens->count);
    QW_PUSH(&p->save_points, (qw_save_point){{0, tokens->count - 1}, QW_SAVE_UNDO});
}

size_t qw_prompt_region_of(const qw_prompt *p, size_t token) {
    for (size_t i = p->regions.count; i-- > 0;)
        if (p->regions.items[i].place.token <= token) return p->regions.items[i].message;
    return QW_REGION_OPENING;
}

/* A run starts after the control token that ends the one before. */
static qw_place run_start(const qw_prompt *p, size_t run) {
    if (run == 0) return (qw_place){0, 0};
    const qw_text_run *before = &p->runs.items[run - 1];
    if (before->control == QW_NO_TOKEN) return before->end;
    size_t control_bytes = qw_vocab_piece(&p->tokenizer->vocab, before->control).size;
    size_t tokens = before->image ? qw_grid_tokens(before->image->grid) : 1;
    return (qw_place){before->end.offset + control_bytes, before->end.token + tokens};
}

size_t qw_prompt_offset_of(const qw_prompt *p, size_t token) {
    const qw_vocab *vocab = &p->tokenizer->vocab;
    size_t offset = 0;
    for (size_t i = 0; i < token; i++) offset += qw_vocab_piece(vocab, p->tokens.items[i]).size;
    for (size_t i = 0; i < p->runs.count && p->runs.items[i].end.token < token; i++)
        if (p->runs.items[i].image) offset += qw_vocab_piece(vocab, p->runs.items[i].control).size;
    return offset;
}

static qw_status encode_image(qw_prompt *p, const qw_image_part *image, size_t max_tokens,
                              qw_error *err) {
    QW_PUSH(&p->images, (qw_prompt_image){p->tokens.count, image->grid, image->id, image->data});
    for (size_t i = 0; i < qw_grid_tokens(image->grid); i++)
        QW_PUSH(&p->tokens, qw_image_token(image->id, i));
    if (p->tokens.count <= max_tokens) return QW_OK;
    return QW_FAIL(err, QW_OVERFLOW, "the prompt has more than %zu tokens", max_tokens);
}

static qw_status encode_run(qw_prompt *p, size_t index, qw_token_cache *cache, size_t max_tokens,
                            qw_error *err) {
    qw_text_run *run = &p->runs.items[index];
    qw_str text = qw_str_slice(qw_buf_str(&p->text), run_start(p, index).offset, run->end.offset);
    qw_encoding how = {.verbatim = run->verbatim, .max_tokens = max_tokens};
    if (text.size > 0) QW_TRY(qw_token_cache_encode(cache, p->epoch, text, how, &p->tokens, err));
    run->end.token = p->tokens.count;
    if (run->image) return encode_image(p, run->image, max_tokens, err);
    if (run->control != QW_NO_TOKEN) QW_PUSH(&p->tokens, run->control);
    return QW_OK;
}

/* A token boundary within a run. Starts zeroed, and only moves forward. */
typedef struct {
    size_t run;
    qw_place at;
} cursor;

/* Rounds a place down to a token boundary. Normalisation may have changed its run's length, which
 * only moves a save point by a few tokens. */
static void locate(const qw_prompt *p, cursor *c, qw_place *place) {
    while (p->runs.items[c->run].end.offset < place->offset) c->at = run_start(p, ++c->run);
    qw_place end = p->runs.items[c->run].end;
    if (place->offset == end.offset) c->at = end;
    while (c->at.token < end.token) {
        size_t size = qw_vocab_piece(&p->tokenizer->vocab, p->tokens.items[c->at.token]).size;
        if (c->at.offset + size > place->offset) break;
        c->at = (qw_place){c->at.offset + size, c->at.token + 1};
    }
    place->token = c->at.token;
}

qw_status qw_prompt_tokenize(qw_prompt *p, qw_token_cache *cache, size_t max_tokens,
                             qw_error *err) {
    qw_prompt_put_break(p); /* Ends the last run. */
    for (size_t i = 0; i < p->runs.count; i++) QW_TRY(encode_run(p, i, cache, max_tokens, err));
    cursor c = {0};
    for (size_t i = 0; i < p->save_points.count; i++) locate(p, &c, &p->save_points.items[i].place);
    c = (cursor){0};
    for (size_t i = 0; i < p->regions.count; i++) locate(p, &c, &p->regions.items[i].place);
    return QW_OK;
}

#include "prompt/prompt.h"

#include <stdlib.h>

void qw_prompt_free(qw_prompt *p) {
    qw_buf_free(&p->text);
    free(p->seams.items);
    free(p->save_points.items);
    free(p->regions.items);
    free(p->tokens.items);
    *p = (qw_prompt){.tokenizer = p->tokenizer};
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
    QW_PUSH(&p->seams, (qw_seam){here(p), control, p->in_generated});
    p->in_generated = false;
    if (control != QW_NO_TOKEN) qw_tokenizer_decode(p->tokenizer, &control, 1, &p->text);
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

void qw_prompt_mark(qw_prompt *p, qw_save_kind kind) {
    QW_PUSH(&p->save_points, (qw_save_point){here(p), kind});
}

void qw_prompt_begin_region(qw_prompt *p, size_t message) {
    QW_PUSH(&p->regions, (qw_region){here(p), message});
}

size_t qw_prompt_region_of(const qw_prompt *p, size_t token) {
    for (size_t i = p->regions.count; i-- > 0;)
        if (p->regions.items[i].place.token <= token) return p->regions.items[i].message;
    return QW_REGION_OPENING;
}

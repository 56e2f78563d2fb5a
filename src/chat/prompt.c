#include "chat/prompt.h"

#include <pthread.h>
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

/* A run of text between control tokens, just tokenized, and a cursor within it. */
typedef struct {
    size_t end_offset, end_token;
    qw_place cursor;
} run;

/* Rounds a place within the run down to a token boundary. Normalisation may have changed the run's
 * length, which only moves a save point by a few tokens. */
static void locate(const qw_prompt *p, run *r, qw_place *place) {
    if (place->offset == r->end_offset) r->cursor.token = r->end_token;
    while (r->cursor.token < r->end_token) {
        size_t size = qw_vocab_piece(&p->tokenizer->vocab, p->tokens.items[r->cursor.token]).size;
        if (r->cursor.offset + size > place->offset) break;
        r->cursor = (qw_place){r->cursor.offset + size, r->cursor.token + 1};
    }
    place->token = r->cursor.token;
}

struct qw_prompt_memo {
    pthread_mutex_t lock;
    qw_prompt last; /* Its text, seams and tokens. */
};

qw_prompt_memo *qw_prompt_memo_create(void) {
    qw_prompt_memo *memo = qw_alloc(1, sizeof *memo);
    pthread_mutex_init(&memo->lock, NULL);
    return memo;
}

void qw_prompt_memo_free(qw_prompt_memo *memo) {
    qw_prompt_free(&memo->last);
    pthread_mutex_destroy(&memo->lock);
    free(memo);
}

/* Takes over the tokens up to the last seam that both prompts share, and returns how many seams
 * that is. Each run between seams is tokenized on its own, so nothing later can change them. */
static size_t recall_tokens(qw_prompt *p, qw_prompt_memo *memo) {
    const qw_prompt *last = &memo->last;
    size_t shared = 0;
    pthread_mutex_lock(&memo->lock);
    for (size_t offset = 0; shared + 1 < qw_min(p->seams.count, last->seams.count); shared++) {
        qw_seam *seam = &p->seams.items[shared];
        const qw_seam *known = &last->seams.items[shared];
        size_t end = seam->place.offset;
        if (end != known->place.offset || seam->control != known->control ||
            seam->verbatim != known->verbatim ||
            memcmp(p->text.data + offset, last->text.data + offset, end - offset) != 0)
            break;
        seam->place.token = known->place.token;
        offset = end;
    }
    if (shared > 0)
        qw_tokens_append(&p->tokens, last->tokens.items,
                         p->seams.items[shared - 1].place.token + 1);
    pthread_mutex_unlock(&memo->lock);
    return shared;
}

static void memorize(const qw_prompt *p, qw_prompt_memo *memo) {
    qw_prompt *last = &memo->last;
    pthread_mutex_lock(&memo->lock);
    qw_buf_truncate(&last->text, 0);
    qw_buf_append(&last->text, qw_buf_str(&p->text));
    last->tokens.count = last->seams.count = 0;
    qw_tokens_append(&last->tokens, p->tokens.items, p->tokens.count);
    for (size_t i = 0; i < p->seams.count; i++) QW_PUSH(&last->seams, p->seams.items[i]);
    pthread_mutex_unlock(&memo->lock);
}

qw_status qw_prompt_tokenize(qw_prompt *p, qw_prompt_memo *memo, size_t max_tokens, qw_error *err) {
    qw_prompt_put_control(p, QW_NO_TOKEN);
    size_t known = recall_tokens(p, memo);
    qw_place start = {0, 0};
    size_t save_point = 0;
    size_t region = 0;
    for (size_t i = 0; i < p->seams.count; i++) {
        qw_seam *seam = &p->seams.items[i];
        if (i >= known) {
            qw_encoding how = {.verbatim = seam->verbatim, .max_tokens = max_tokens};
            qw_str text = qw_str_slice(qw_buf_str(&p->text), start.offset, seam->place.offset);
            if (text.size > 0)
                QW_TRY(qw_tokenizer_encode(p->tokenizer, text, how, &p->tokens, err));
            seam->place.token = p->tokens.count;
        }
        run r = {seam->place.offset, seam->place.token, start};
        for (; save_point < p->save_points.count &&
               p->save_points.items[save_point].place.offset <= r.end_offset;
             save_point++)
            locate(p, &r, &p->save_points.items[save_point].place);
        r.cursor = start;
        for (; region < p->regions.count && p->regions.items[region].place.offset <= r.end_offset;
             region++)
            locate(p, &r, &p->regions.items[region].place);
        if (seam->control == QW_NO_TOKEN) break;
        if (i >= known) QW_PUSH(&p->tokens, seam->control);
        start = (qw_place){r.end_offset + qw_vocab_piece(&p->tokenizer->vocab, seam->control).size,
                           r.end_token + 1};
    }
    memorize(p, memo);
    return QW_OK;
}

size_t qw_prompt_region_of(const qw_prompt *p, size_t token) {
    for (size_t i = p->regions.count; i-- > 0;)
        if (p->regions.items[i].place.token <= token) return p->regions.items[i].message;
    return QW_REGION_OPENING;
}

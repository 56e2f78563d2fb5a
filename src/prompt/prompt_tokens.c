/* From a prompt's text to its tokens. Each run of text between two seams is tokenized on its own,
 * so nothing after a seam can change the tokens before it. */
#include <pthread.h>
#include <stdlib.h>

#include "prompt/prompt.h"

struct qw_prompt_memo {
    pthread_mutex_t lock;
    qw_buf text;
    QW_ARRAY(qw_seam) seams;
    qw_tokens tokens;
};

qw_prompt_memo *qw_prompt_memo_create(void) {
    qw_prompt_memo *memo = qw_alloc(1, sizeof *memo);
    pthread_mutex_init(&memo->lock, NULL);
    return memo;
}

void qw_prompt_memo_free(qw_prompt_memo *memo) {
    qw_buf_free(&memo->text);
    free(memo->seams.items);
    free(memo->tokens.items);
    pthread_mutex_destroy(&memo->lock);
    free(memo);
}

static void memorize(qw_prompt_memo *memo, const qw_prompt *p) {
    pthread_mutex_lock(&memo->lock);
    qw_buf_truncate(&memo->text, 0);
    memo->seams.count = 0;
    memo->tokens.count = 0;
    qw_buf_append(&memo->text, qw_buf_str(&p->text));
    QW_APPEND(&memo->seams, p->seams.items, p->seams.count);
    QW_APPEND(&memo->tokens, p->tokens.items, p->tokens.count);
    pthread_mutex_unlock(&memo->lock);
}

/* Takes over the tokens up to the last seam that both prompts share, its control token included,
 * and returns how many seams that is. */
static size_t recall_tokens(qw_prompt_memo *memo, qw_prompt *p) {
    size_t shared = 0;
    pthread_mutex_lock(&memo->lock);
    for (size_t offset = 0; shared + 1 < qw_min(p->seams.count, memo->seams.count); shared++) {
        qw_seam *seam = &p->seams.items[shared];
        const qw_seam *known = &memo->seams.items[shared];
        size_t end = seam->place.offset;
        if (end != known->place.offset || seam->control != known->control ||
            seam->verbatim != known->verbatim ||
            memcmp(p->text.data + offset, memo->text.data + offset, end - offset) != 0)
            break;
        seam->place.token = known->place.token;
        offset = end;
    }
    if (shared > 0)
        QW_APPEND(&p->tokens, memo->tokens.items, p->seams.items[shared - 1].place.token + 1);
    pthread_mutex_unlock(&memo->lock);
    return shared;
}

/* Where the run that ends at this seam starts: after the control token of the seam before. */
static qw_place run_start(const qw_prompt *p, size_t seam) {
    if (seam == 0) return (qw_place){0, 0};
    const qw_seam *before = &p->seams.items[seam - 1];
    size_t control_bytes = qw_vocab_piece(&p->tokenizer->vocab, before->control).size;
    return (qw_place){before->place.offset + control_bytes, before->place.token + 1};
}

static qw_status encode_run(qw_prompt *p, size_t index, size_t max_tokens, qw_error *err) {
    qw_seam *seam = &p->seams.items[index];
    qw_str text =
        qw_str_slice(qw_buf_str(&p->text), run_start(p, index).offset, seam->place.offset);
    qw_encoding how = {.verbatim = seam->verbatim, .max_tokens = max_tokens};
    if (text.size > 0) QW_TRY(qw_tokenizer_encode(p->tokenizer, text, how, &p->tokens, err));
    seam->place.token = p->tokens.count;
    if (seam->control != QW_NO_TOKEN) QW_PUSH(&p->tokens, seam->control);
    return QW_OK;
}

/* A token boundary in the run that ends at `seam`. Starts zeroed, and only moves forward. */
typedef struct {
    size_t seam;
    qw_place at;
} cursor;

/* Rounds a place down to a token boundary. Normalisation may have changed its run's length, which
 * only moves a save point by a few tokens. */
static void locate(const qw_prompt *p, cursor *c, qw_place *place) {
    while (p->seams.items[c->seam].place.offset < place->offset) c->at = run_start(p, ++c->seam);
    qw_place end = p->seams.items[c->seam].place;
    if (place->offset == end.offset) c->at = end;
    while (c->at.token < end.token) {
        size_t size = qw_vocab_piece(&p->tokenizer->vocab, p->tokens.items[c->at.token]).size;
        if (c->at.offset + size > place->offset) break;
        c->at = (qw_place){c->at.offset + size, c->at.token + 1};
    }
    place->token = c->at.token;
}

qw_status qw_prompt_tokenize(qw_prompt *p, qw_prompt_memo *memo, size_t max_tokens, qw_error *err) {
    qw_prompt_put_control(p, QW_NO_TOKEN); /* The seam at the end. */
    for (size_t i = recall_tokens(memo, p); i < p->seams.count; i++)
        QW_TRY(encode_run(p, i, max_tokens, err));
    memorize(memo, p);
    cursor c = {0};
    for (size_t i = 0; i < p->save_points.count; i++) locate(p, &c, &p->save_points.items[i].place);
    c = (cursor){0};
    for (size_t i = 0; i < p->regions.count; i++) locate(p, &c, &p->regions.items[i].place);
    return QW_OK;
}

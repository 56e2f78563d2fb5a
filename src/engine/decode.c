/* A job's reply. A draft's tokens are sampled from the model's own logits, exactly as without it,
 * and it ends at the first that differs from the guess. So drafts change no reply. */
#include "base/clock.h"
#include "engine/job.h"

/* With a top-k list, the row is only fetched if that does not settle it. */
static qw_status sample_next(qw_job *job, qw_backend *backend, const qw_logit_row *row,
                             const qw_topk *list, qw_sample *out, qw_error *err) {
    qw_steering steering = job->request.steer(job->request.context);
    if (list && qw_sampler_next_among(&job->sampler, row, list, steering, out)) return QW_OK;
    if (list) backend->ops->step_logits(backend, row->values);
    return qw_sampler_next(&job->sampler, row, steering, out, err);
}

/* `row` follows the first `length` tokens of the sequence. */
static qw_status emit(qw_job *job, qw_runner *runner, const qw_logit_row *row, const qw_topk *list,
                      size_t length, qw_error *err) {
    qw_outcome *outcome = &job->outcome;
    qw_live *live = &runner->live;
    qw_sample sample;
    qw_status st = sample_next(job, live->backend, row, list, &sample, err);
    if (st != QW_OK) {
        qw_live_reset(live); /* Nothing of it may reach the disk. */
        return st;
    }
    if (outcome->generated_tokens++ == 0)
        outcome->first_token_seconds = qw_now() - job->submitted_at;
    qw_key_append(&job->key, &sample.chosen.token, 1);
    qw_drafter_note_token(&runner->drafter, job->key.tokens.items, job->key.tokens.count);
    qw_error ignored; /* Running out of context or memory ends the reply as its limit would. */
    bool last = outcome->generated_tokens == job->request.max_tokens ||
                length + 1 >= runner->budget.context ||
                qw_runner_make_room(runner, length + 1, &ignored) != QW_OK;
    job->verdict = job->request.on_token(job->request.context, &sample, last);
    live->tip_may_match = job->verdict.may_match;
    job->ended = last || job->verdict.stop;
    return QW_OK;
}

qw_status qw_job_sample(qw_job *job, qw_runner *runner, qw_error *err) {
    return emit(job, runner, &runner->logits, NULL, qw_live_length(&runner->live), err);
}

/* Room for the draft and for the token after it is made now: making it later would drop the draft.
 */
static qw_draft_plan plan_draft(const qw_job *job, qw_runner *runner, size_t most) {
    size_t length = qw_live_length(&runner->live);
    most = qw_min(most, qw_min(job->request.max_tokens - job->outcome.generated_tokens,
                               runner->budget.context - 1 - length));
    qw_draft_plan plan =
        qw_drafter_plan(&runner->drafter, job->key.tokens.items, job->key.tokens.count,
                        qw_max(qw_min(most, runner->live.backend->most_verified), 1) - 1);
    qw_error ignored;
    if (plan.tokens && qw_runner_make_room(runner, length + plan.tokens + 2, &ignored) != QW_OK)
        plan.tokens = 0;
    return plan;
}

static qw_status take_step(qw_job *job, qw_runner *runner, qw_error *err) {
    qw_live *live = &runner->live;
    qw_token token = job->key.tokens.items[job->fed];
    qw_topk list;
    bool lists = live->backend->ops->step != NULL;
    double start = qw_now();
    QW_TRY(lists ? qw_live_step(live, token, &list, err)
                 : qw_live_feed(live, &token, 1, QW_LOGITS_LAST, runner->logits.values, err));
    qw_drafter_note_pass(&runner->drafter, (qw_draft_plan){0}, 0, 0, qw_now() - start);
    job->fed++;
    return emit(job, runner, &runner->logits, lists ? &list : NULL, qw_live_length(live), err);
}

static qw_status try_draft(qw_job *job, qw_runner *runner, qw_draft_plan plan, qw_error *err) {
    qw_live *live = &runner->live;
    const qw_tokens *text = &job->key.tokens;
    qw_token tokens[QW_MAX_DRAFT] = {text->items[job->fed]};
    double start = qw_now();
    if (plan.source == QW_BY_MTP)
        QW_TRY(qw_live_guess(live, tokens[0], plan.tokens, tokens + 1, err));
    else
        qw_match_guess(runner->drafter.match, text->items, text->count, tokens + 1, plan.tokens);
    double guessed = qw_now();
    qw_logit_row row = runner->logits;
    qw_topk list;
    bool lists = live->backend->ops->topk != NULL;
    QW_TRY(qw_live_verify(live, tokens, plan.tokens + 1, lists ? NULL : row.values, err));
    double seconds = qw_now() - guessed;
    size_t kept = 0;
    do {
        if (lists) live->backend->ops->topk(live->backend, kept, &list);
        QW_TRY(emit(job, runner, &row, lists ? &list : NULL, qw_live_length(live) + ++kept, err));
        row.values += row.size;
    } while (!job->ended && kept <= plan.tokens && text->items[text->count - 1] == tokens[kept]);
    double sampled = qw_now();
    QW_TRY(qw_live_commit(live, tokens, kept, err));
    job->fed += kept;
    job->outcome.drafted_tokens[plan.source] += plan.tokens;
    job->outcome.accepted_tokens[plan.source] += kept - 1;
    qw_drafter_note_pass(&runner->drafter, plan, kept - 1, guessed - start,
                         seconds + qw_now() - sampled);
    return QW_OK;
}

qw_status qw_job_decode(qw_job *job, qw_runner *runner, size_t most, qw_error *err) {
    QW_TRY(qw_runner_make_room(runner, qw_live_length(&runner->live) + 1, err));
    qw_draft_plan plan = plan_draft(job, runner, most);
    return plan.tokens ? try_draft(job, runner, plan, err) : take_step(job, runner, err);
}

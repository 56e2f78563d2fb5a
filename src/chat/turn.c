#include "chat/turn.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/utf8.h"

/* Tokens that come faster are delivered together. The owner then wakes by its own timer, which
 * spares the engine's thread a system call for each token. */
#define DELIVERY_SECONDS 0.01

/* --- On the engine's thread --- */

static bool offers_calls(const qw_turn *turn) {
    const qw_conversation *c = turn->conversation;
    return c && c->tools.count > 0 && c->call_policy != QW_CALLS_NONE;
}

static bool is_forced(const qw_turn *turn) {
    return turn->generation->forced_text.data != NULL;
}

/* A character that has begun gets a few more tokens to end in. */
static bool has_spent_budget(const qw_turn *turn) {
    size_t grace = qw_parser_is_within_character(&turn->parser) ? 3 : 0;
    return qw_parser_is_in_reasoning(&turn->parser) && turn->reasoning_tokens >= grace &&
           turn->reasoning_tokens - grace >= turn->generation->thinking_budget;
}

static qw_steering steer(void *context) {
    qw_turn *turn = context;
    qw_steering steering = {QW_NO_TOKEN};
    qw_token_bans_apply(&turn->bans, &turn->parser, &steering);
    bool script_is_due = is_forced(turn) || turn->scripted > 0 || has_spent_budget(turn);
    if (script_is_due && turn->scripted < turn->script.count)
        steering.forced = turn->script.items[turn->scripted++];
    else if (qw_parser_is_done(&turn->parser))
        steering.forced = qw_chat_controls(turn->chat)->end_of_turn;
    else if (turn->constrained)
        steering.mask = qw_constraint_mask(turn->constraint);
    return steering;
}

/* Whether the next prompt will hold the reply as it was generated, reasoning included. */
static bool next_prompt_keeps_reply(const qw_turn *turn, bool may_call) {
    return qw_prepared_keeps_reply(&turn->prepared, may_call, turn->generated.count);
}

static void finish_parsing(qw_turn *turn, bool by_model) {
    qw_parser_finish(&turn->parser, by_model);
    turn->parsed_all = true;
    if (!qw_parser_is_in_reasoning(&turn->parser)) turn->reasoning_tokens -= turn->doubtful_tokens;
}

static qw_verdict end_reply(qw_turn *turn, bool by_model) {
    finish_parsing(turn, by_model);
    qw_finish finish = turn->reply.finish;
    bool calls = finish == QW_FINISH_TOOL_CALLS;
    turn->is_cacheable =
        qw_parser_ended_outside_markup(&turn->parser) && finish != QW_FINISH_STOP_STRING;
    return (qw_verdict){true, turn->is_cacheable && next_prompt_keeps_reply(turn, calls), calls};
}

/* The constraint must see a token before the parser, which it tells how to read values. */
static void follow_constraint(qw_turn *turn, qw_token token, bool ends_turn) {
    turn->is_stuck = !qw_constraint_take(turn->constraint, token);
    turn->constrained = !ends_turn; /* The reply may go on, under ignore_eos. */
    if (qw_constraint_is_answer(turn->constraint)) qw_parser_forbid_calls(&turn->parser);
}

static void parse_token(qw_turn *turn, qw_token token) {
    qw_parser *parser = &turn->parser;
    bool was_doubtful = qw_parser_doubts_reasoning(parser);
    turn->reasoning_tokens += qw_parser_is_in_reasoning(parser);
    /* A constraint takes the first </think> for the end, and the budget's must count too. */
    bool binding = turn->constrained || (!is_forced(turn) && turn->scripted > 0);
    qw_str piece = qw_vocab_piece(&qw_chat_tokenizer(turn->chat)->vocab, token);
    if (token == qw_chat_controls(turn->chat)->end_of_thought)
        qw_parser_feed_think_end(parser, binding);
    else
        qw_parser_feed(parser, qw_line_limit_take(&turn->line_limit, piece, qw_now()));
    turn->doubtful_tokens =
        qw_parser_doubts_reasoning(parser) ? turn->doubtful_tokens + was_doubtful : 0;
}

static qw_verdict on_token(void *context, const qw_sample *sample, bool last) {
    qw_turn *turn = context;
    const qw_control_tokens *controls = qw_chat_controls(turn->chat);
    qw_token token = sample->chosen.token;
    bool script_ended = is_forced(turn) && turn->scripted == turn->script.count;
    bool ends_turn = token == controls->end_of_turn || token == controls->end_of_text ||
                     (turn->prepared.is_fim && qw_fim_ends_at(&controls->fim, token));
    if (turn->constrained) follow_constraint(turn, token, ends_turn);
    bool stops = ends_turn && (!turn->generation->ignore_eos || script_ended || turn->is_stuck);
    qw_turn_lock(turn);
    if (turn->generation->logprobs) QW_PUSH(&turn->samples, *sample);
    if (!stops) {
        QW_PUSH(&turn->generated, token);
        parse_token(turn, token);
    }
    qw_verdict verdict = {.may_match = next_prompt_keeps_reply(turn, offers_calls(turn))};
    if (!stops && !is_forced(turn) && !turn->generation->ignore_eos)
        turn->loop_period = qw_loop_watch_step(&turn->loop_watch, &turn->generated);
    bool is_cut =
        last || script_ended || turn->is_stuck || turn->loop_period > 0 || turn->line_limit.reached;
    if (stops || is_cut || qw_parser_stopped(&turn->parser))
        verdict = end_reply(turn, stops && !turn->is_stuck);
    turn->has_news = true;
    if (turn->awaits_token) pthread_cond_signal(&turn->changed);
    qw_turn_unlock(turn);
    return verdict;
}

static void on_score(void *context, const qw_sample *sample) {
    qw_turn *turn = context;
    qw_turn_lock(turn);
    QW_PUSH(&turn->scores, *sample);
    qw_turn_unlock(turn);
}

static void on_end(void *context, const qw_outcome *outcome) {
    qw_turn *turn = context;
    qw_turn_lock(turn);
    if (!turn->parsed_all) finish_parsing(turn, false);
    turn->outcome = *outcome;
    if (qw_chat_is_observed(turn->chat))
        qw_tokens_append(&turn->sequence, outcome->sequence->items, outcome->sequence->count);
    turn->outcome.sequence = &turn->sequence;
    turn->has_news = turn->has_outcome = true;
    pthread_cond_signal(&turn->changed);
    qw_turn_unlock(turn);
}

/* --- On the owner's thread --- */

void qw_turn_lock(qw_turn *turn) {
    pthread_mutex_lock(&turn->lock);
}

void qw_turn_unlock(qw_turn *turn) {
    pthread_mutex_unlock(&turn->lock);
}

static qw_turn *create(qw_chat *chat, const qw_generation *generation, const char *id) {
    qw_turn *turn = qw_alloc(1, sizeof *turn);
    turn->chat = chat;
    turn->generation = generation;
    turn->line_limit.rules = generation->line_rules;
    snprintf(turn->id, sizeof turn->id, "%s", id);
    pthread_mutex_init(&turn->lock, NULL);
    pthread_cond_init(&turn->changed, NULL);
    return turn;
}

static void destroy(qw_turn *turn) {
    qw_parser_free(&turn->parser);
    qw_constraint_free(turn->constraint);
    qw_reply_free(&turn->reply);
    qw_prepared_free(&turn->prepared);
    free(turn->samples.items);
    free(turn->scores.items);
    free(turn->generated.items);
    free(turn->script.items);
    free(turn->sequence.items);
    pthread_cond_destroy(&turn->changed);
    pthread_mutex_destroy(&turn->lock);
    free(turn);
}

static qw_status encode_markup(const qw_turn *turn, qw_str text, qw_tokens *out, qw_error *err) {
    qw_encoding how = {
        .parse_control = true, .verbatim = true, .max_tokens = qw_chat_token_limit(turn->chat)};
    return qw_tokenizer_encode(qw_chat_tokenizer(turn->chat), text, how, out, err);
}

static qw_status write_script(qw_turn *turn, qw_error *err) {
    qw_str reasoning_end = qw_str_of(qw_render_reasoning_end(qw_chat_template(turn->chat)));
    if (is_forced(turn)) {
        if (!qw_chat_allows_forced_output(turn->chat))
            return QW_FAIL(err, QW_INVALID,
                           "'qwarm_force' needs a server started with --allow-forced-output");
        if (turn->thinking && turn->generation->forced_reasoning.data) {
            QW_TRY(encode_markup(turn, turn->generation->forced_reasoning, &turn->script, err));
            QW_TRY(encode_markup(turn, reasoning_end, &turn->script, err));
        }
        QW_TRY(encode_markup(turn, turn->generation->forced_text, &turn->script, err));
        if (!turn->generation->forced_cut)
            QW_PUSH(&turn->script, qw_chat_controls(turn->chat)->end_of_turn);
        return QW_OK;
    }
    return turn->thinking ? encode_markup(turn, reasoning_end, &turn->script, err) : QW_OK;
}

/* The start of the answer that the request gave, as the prompt has it. Empty if there is none. */
static qw_str continued_text(const qw_turn *turn) {
    const qw_conversation *c = turn->conversation;
    if (!c->continues_last) return QW_STR("");
    qw_str text = c->messages.items[c->messages.count - 1].text;
    return qw_chat_template(turn->chat)->thinks ? qw_utf8_trim(text) : text;
}

/* Forced output ignores the constraint, but a schema that cannot be enforced is still refused. */
static qw_status constrain(qw_turn *turn, qw_error *err) {
    const qw_conversation *c = turn->conversation;
    qw_chat *chat = turn->chat;
    if (!qw_conversation_is_constrained(c)) return QW_OK;
    QW_TRY(qw_constraint_create(c, qw_chat_tokenizer(chat), qw_chat_token_index(chat),
                                (qw_reply_layout){turn->thinking, qw_chat_template(chat)->is_qwen4},
                                &turn->constraint, err));
    turn->constrained = !is_forced(turn);
    if (!c->continues_last || !c->format.wanted || c->call_policy == QW_CALLS_REQUIRED)
        return QW_OK;
    qw_str begun = continued_text(turn);
    bool fits = qw_constraint_take_text(turn->constraint, begun);
    if (fits && (begun.size == 0 || qw_constraint_is_answer(turn->constraint))) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "the last message, which the reply continues, does not fit '%s'",
                   c->format.field);
}

static void prepare_parser(qw_turn *turn) {
    const qw_generation *g = turn->generation;
    const qw_conversation *c = turn->conversation;
    /* A mask then decides how the answer starts, and bans could leave it no token. */
    bool has_fixed_start = c && (c->format.wanted || c->call_policy == QW_CALLS_REQUIRED);
    qw_parser_config config = {
        .thinking = turn->thinking,
        .tools = offers_calls(turn) ? &c->tools : NULL,
        .stops = {g->stops.items, g->stops.count},
        .id_seed = qw_entropy(),
        .single_call = c && c->single_call,
        .value_types = turn->constrained ? qw_constraint_value_types(turn->constraint) : NULL,
        .has_think_tags = c && qw_chat_template(turn->chat)->thinks,
        .is_compact = c && qw_chat_template(turn->chat)->is_qwen4,
        .continued = c && !has_fixed_start ? continued_text(turn) : QW_STR(""),
    };
    qw_parser_init(&turn->parser, &config, &turn->reply);
    qw_ban_rules rules = {
        .needs_answer = turn->thinking && !g->ignore_eos && !has_fixed_start,
        .has_think_tags = config.has_think_tags && config.continued.size == 0 && !has_fixed_start,
        .forbids_calls = c && c->tools.count > 0 && !offers_calls(turn),
    };
    turn->bans = qw_token_bans_for(qw_chat_tokenizer(turn->chat), rules);
}

static qw_status submit(qw_turn *turn, bool exact, qw_error *err) {
    const qw_generation *g = turn->generation;
    prepare_parser(turn);
    QW_TRY(write_script(turn, err));
    qw_request request = {
        .exact = exact,
        .transient = turn->prepared.is_fim,
        .sampling = g->sampling,
        .logprobs = g->logprobs,
        .top_logprobs = g->top_logprobs,
        .max_tokens = is_forced(turn) ? qw_min(g->max_tokens, turn->script.count) : g->max_tokens,
        .on_score = g->score_prompt ? on_score : NULL,
        .steer = steer,
        .on_token = on_token,
        .on_end = on_end,
        .context = turn,
    };
    memcpy(request.id, turn->id, sizeof request.id);
    return qw_chat_submit(turn->chat, &turn->prepared.prompt, &request, err);
}

static qw_status keep_if_started(qw_turn *turn, qw_status st, qw_turn **out) {
    if (st != QW_OK) destroy(turn);
    *out = st == QW_OK ? turn : NULL;
    return st;
}

qw_status qw_turn_start(qw_chat *chat, qw_conversation *c, const qw_generation *generation,
                        const char *id, qw_turn **out, qw_error *err) {
    qw_turn *turn = create(chat, generation, id);
    const qw_template *template = qw_chat_template(chat);
    turn->conversation = c;
    turn->thinking = qw_render_thinks(template, c);
    qw_status st = qw_chat_render(chat, c, &turn->prepared, err);
    if (st == QW_OK) st = qw_chat_tokenize(chat, &turn->prepared.prompt, err);
    if (st == QW_OK)
        st = encode_markup(turn, qw_str_of(qw_render_opening(template, turn->thinking)),
                           &turn->generated, err);
    if (st == QW_OK) st = constrain(turn, err);
    if (st == QW_OK) qw_chat_index_conversation(chat, c, &turn->prepared);
    if (st == QW_OK) st = submit(turn, false, err);
    return keep_if_started(turn, st, out);
}

qw_status qw_turn_start_raw(qw_chat *chat, const qw_tokens *prompt, bool exact,
                            const qw_generation *generation, const char *id, qw_turn **out,
                            qw_error *err) {
    qw_turn *turn = create(chat, generation, id);
    qw_chat_prepare_raw(chat, prompt, &turn->prepared);
    return keep_if_started(turn, submit(turn, exact, err), out);
}

static qw_ending ending_of(const qw_turn *turn) {
    static_assert((int)QW_ENDED_BY_LENGTH == (int)QW_FINISH_LENGTH, "the enums start alike");
    if (turn->outcome.status == QW_OK) return (qw_ending)turn->reply.finish;
    return turn->outcome.status == QW_CANCELLED ? QW_ENDED_BY_CANCEL : QW_ENDED_IN_ERROR;
}

static void report(qw_turn *turn) {
    qw_chat_report(turn->chat, turn->conversation, &turn->prepared, &turn->outcome, turn->id,
                   ending_of(turn));
    if (turn->loop_period > 0)
        qw_warn("ended %s in an endless loop with a period of %zu tokens", turn->id,
                turn->loop_period);
    if (turn->is_stuck) qw_warn("ended %s where no token could go on within its schema", turn->id);
}

bool qw_turn_wait(qw_turn *turn, double seconds) {
    if (turn->ended) return false;
    qw_turn_lock(turn);
    double pause = fmin(turn->delivered_at + DELIVERY_SECONDS - qw_now(), seconds);
    if (pause > 0 && !turn->has_outcome) qw_cond_wait_for(&turn->changed, &turn->lock, pause);
    turn->awaits_token = true;
    if (!turn->has_news) qw_cond_wait_for(&turn->changed, &turn->lock, seconds - fmax(pause, 0));
    turn->awaits_token = false;
    bool has_news = turn->has_news;
    if (has_news) turn->delivered_at = qw_now();
    turn->has_news = false;
    turn->ended = turn->has_outcome;
    qw_turn_unlock(turn);
    if (turn->ended) {
        report(turn);
        if (turn->is_cacheable)
            qw_chat_remember_reply(turn->chat, turn->conversation, &turn->prepared, &turn->reply,
                                   &turn->generated);
    }
    return has_news;
}

void qw_turn_abandon(qw_turn *turn) {
    if (!turn->ended) qw_chat_cancel(turn->chat, turn->id);
    while (!turn->ended) qw_turn_wait(turn, 1);
}

void qw_turn_close(qw_turn *turn) {
    if (!turn) return;
    qw_turn_abandon(turn);
    destroy(turn);
}

#include "engine/save_policy.h"

/* A conversation writes at most 2.5 times its KV, so its snapshots may take 1.5 times. This leaves
 * a little for headers and tokens. */
#define SNAPSHOT_SHARE 1.45
/* Stopping the server saves the undo snapshot and the tip, whatever they cost. */
enum { FINAL_SNAPSHOTS = 2 };

enum { HUMAN_ROLES = QW_ROLE_HUMAN | QW_ROLE_BEFORE_HUMAN };

static bool is_queued(const qw_snapshot *snapshot) {
    return (snapshot->planned || snapshot->saving) && !snapshot->rows_only;
}

/* The deepest snapshot within `tokens` that the store has or is about to get. */
static size_t saved_within(const qw_sequence *s, size_t tokens, bool with_progress) {
    size_t deepest = 0;
    for (size_t i = s->path.count; i-- > 0 && !deepest;) {
        const qw_checkpoint *c = &s->path.items[i];
        if (c->end_token <= tokens && c->snapshot_bytes > 0 &&
            (with_progress || c->kind != QW_SAVE_PROGRESS))
            deepest = c->end_token;
    }
    if (s->awaited.saved_tokens <= tokens) deepest = qw_max(deepest, s->awaited.saved_tokens);
    for (size_t i = 0; i < s->snapshots.count; i++) {
        const qw_snapshot *snapshot = &s->snapshots.items[i];
        if (snapshot->tokens <= tokens && is_queued(snapshot) &&
            (with_progress || snapshot->kind != QW_SAVE_PROGRESS))
            deepest = qw_max(deepest, snapshot->tokens);
    }
    return deepest;
}

size_t qw_saved_tokens(const qw_sequence *s) {
    return saved_within(s, SIZE_MAX, true);
}

/* A checkpoint that an interruption forced at some arbitrary place does not stand in for a marked
 * one: every later turn would compute the tokens between them again. */
static bool gains_enough(const qw_sequence *s, size_t tokens, qw_save_kind kind, size_t min_gain) {
    bool marked = kind == QW_SAVE_TOOLS || kind == QW_SAVE_SYSTEM || kind == QW_SAVE_HUMAN;
    return tokens > saved_within(s, tokens, true) &&
           tokens >= saved_within(s, tokens, !marked) + min_gain;
}

/* Whether `more` optional snapshots keep a conversation of this length within the limit on wear. */
static bool can_afford(const qw_sequence *s, size_t tokens, size_t more) {
    size_t count = more + FINAL_SNAPSHOTS;
    for (size_t i = 0; i < s->path.count; i++) /* Eviction may have taken an interval's. */
        count += s->path.items[i].snapshot_bytes > 0 || s->path.items[i].kind == QW_SAVE_INTERVAL;
    for (size_t i = 0; i < s->snapshots.count; i++) count += is_queued(&s->snapshots.items[i]);
    const qw_backend *b = s->device->backend;
    return (double)(count * qw_plane_bytes(b, QW_PLANE_STATE)) <=
           SNAPSHOT_SHARE * (double)(tokens * qw_plane_bytes(b, QW_PLANE_ROWS));
}

/* Rounded rows whose checkpoints are gone can never be written again. */
static bool can_save(const qw_save_rules *rules, const qw_sequence *s) {
    return !s->transient && s->quality.lossy_end <= qw_path_end(&s->path) &&
           qw_store_accepts(rules->store);
}

/* Where the next interval ends. If a checkpoint there would leave a marked place too little to
 * gain, it comes earlier. */
static size_t interval_end(const qw_save_rules *rules, const qw_sequence *s,
                           const qw_marks *marks) {
    size_t min_gain = rules->policy.min_gain;
    size_t due = qw_saved_tokens(s) + rules->policy.interval;
    size_t earliest = due;
    for (const qw_mark *mark = marks->items; mark < marks->items + marks->count; mark++)
        if (mark->kind != QW_SAVE_UNDO && mark->token > due && mark->token < due + min_gain)
            earliest = qw_min(earliest, mark->token - min_gain);
    return s->failed_save ? qw_max(earliest, s->failed_save + min_gain) : earliest;
}

static unsigned role_of(qw_save_kind mark) {
    return mark == QW_SAVE_UNDO    ? QW_ROLE_UNDO
           : mark == QW_SAVE_HUMAN ? QW_ROLE_HUMAN
           : mark == QW_SAVE_TIP   ? QW_ROLE_BEFORE_HUMAN
                                   : 0;
}

static qw_save_kind kind_of(const qw_snapshot *held) {
    return held->roles & HUMAN_ROLES ? QW_SAVE_HUMAN : QW_SAVE_UNDO;
}

size_t qw_next_save_point(const qw_save_rules *rules, const qw_sequence *s, const qw_marks *marks,
                          size_t after) {
    if (!rules->store) return SIZE_MAX;
    size_t due = s->transient ? 0 : interval_end(rules, s, marks);
    size_t next = due > after ? due : SIZE_MAX;
    for (const qw_mark *mark = marks->items; mark < marks->items + marks->count; mark++)
        if (mark->token > after && mark->token < next &&
            (s->transient || role_of(mark->kind) ||
             gains_enough(s, mark->token, mark->kind, rules->policy.min_gain)))
            next = mark->token;
    return next;
}

/* Before a checkpoint at `tokens` passes them, the held snapshots with these roles get checkpoints
 * of their own. One that wear does not allow gets only its rows written. Its snapshot can then be
 * added when the sequence is retired, without writing any row twice. */
static void checkpoint_held(const qw_save_rules *rules, qw_sequence *s, unsigned roles,
                            size_t tokens) {
    for (size_t i = 0; i < s->snapshots.count; i++) {
        qw_snapshot *held = &s->snapshots.items[i];
        if ((held->roles & roles) && !held->planned && !held->saving && held->tokens < tokens &&
            held->tokens > qw_path_end(&s->path) &&
            gains_enough(s, held->tokens, kind_of(held), rules->policy.min_gain))
            qw_sequence_plan_save(held, kind_of(held), !can_afford(s, tokens, 1));
    }
}

typedef struct {
    unsigned roles;     /* To hold here. */
    unsigned old_roles; /* To take from the earlier snapshots. */
    bool saves;
    qw_save_kind kind;
} decision;

static void consider_mark(const qw_save_rules *rules, const qw_sequence *s, qw_mark mark,
                          bool may_queue, decision *d) {
    unsigned role = role_of(mark.kind);
    qw_save_kind kind = role & HUMAN_ROLES ? QW_SAVE_HUMAN : mark.kind;
    d->old_roles |= role;
    if (role != QW_ROLE_UNDO && !d->saves &&
        gains_enough(s, mark.token, kind, rules->policy.min_gain) &&
        (!role || (may_queue && can_afford(s, mark.token, 1))) && can_save(rules, s)) {
        d->saves = true;
        d->kind = kind;
    }
    bool is_saved = d->saves || saved_within(s, mark.token, true) == mark.token;
    if (role == QW_ROLE_UNDO || !is_saved) d->roles |= role;
}

static void consider_interval(const qw_save_rules *rules, qw_sequence *s, const qw_marks *marks,
                              qw_save_place place, decision *d) {
    if (!qw_store_is_healthy(rules->store) && qw_store_accepts(rules->store))
        qw_sequence_update_path(s, rules->store, false); /* A write of its own may have failed. */
    if (place.tokens < interval_end(rules, s, marks) || !can_save(rules, s)) return;
    /* In a reply the undo snapshot comes first, as the client may drop the reply. */
    checkpoint_held(rules, s, place.in_reply ? QW_ALL_ROLES : HUMAN_ROLES, place.tokens);
    d->saves = s->tip_may_match && place.tokens >= interval_end(rules, s, marks);
    d->kind = QW_SAVE_INTERVAL;
}

qw_status qw_take_due_snapshot(const qw_save_rules *rules, qw_sequence *s, const qw_marks *marks,
                               qw_save_place place, qw_error *err) {
    if (!rules->store || place.tokens == 0) return QW_OK;
    decision d = {0};
    for (size_t i = 0; i < marks->count; i++) {
        if (marks->items[i].token != place.tokens) continue;
        if (s->transient) return qw_sequence_keep_mark(s, place.tokens, err);
        consider_mark(rules, s, marks->items[i], place.may_queue, &d);
    }
    if (d.old_roles) {
        /* First, so that the new snapshot can have the old one's memory. */
        qw_sequence_move_roles(s, d.roles, place.tokens);
        qw_sequence_move_roles(s, d.old_roles & ~d.roles, 0);
    }
    if (d.saves)
        checkpoint_held(rules, s, HUMAN_ROLES, place.tokens);
    else
        consider_interval(rules, s, marks, place, &d);
    if (!d.saves && !d.roles) return QW_OK;
    if (!qw_sequence_find_snapshot(s, place.tokens)) {
        if (d.saves && !place.may_queue) return QW_FAIL(err, QW_BUSY, "the write queue is full");
        QW_TRY(qw_sequence_add_snapshot(s, place.tokens, !d.roles, err));
    }
    if (d.saves) qw_sequence_plan_save(qw_sequence_find_snapshot(s, place.tokens), d.kind, false);
    qw_sequence_move_roles(s, d.roles, place.tokens);
    return QW_OK;
}

static void save_held(qw_sequence *s, unsigned roles, size_t min_gain) {
    for (size_t i = 0; i < s->snapshots.count; i++) {
        qw_snapshot *held = &s->snapshots.items[i];
        if ((held->roles & roles) && gains_enough(s, held->tokens, kind_of(held), min_gain))
            qw_sequence_plan_save(held, kind_of(held), false);
    }
}

qw_status qw_plan_retirement(const qw_save_rules *rules, qw_sequence *s, qw_retirement how,
                             qw_error *err) {
    if (!rules->store) return QW_OK;
    qw_sequence_update_path(s, rules->store, false);
    size_t tip = qw_sequence_length(s);
    if (!can_save(rules, s) || (how.optional && !can_afford(s, tip, 2))) return QW_OK;
    bool saves_tip = s->has_state && (s->tip_may_match || how.tip_kind == QW_SAVE_PARKED);
    size_t least = how.keeps_generated && s->generated_end > qw_saved_tokens(s) ? 1 : how.min_gain;
    if (!how.optional)
        save_held(s, can_afford(s, tip, 1) ? HUMAN_ROLES : QW_ROLE_HUMAN, rules->policy.min_gain);
    save_held(s, QW_ROLE_UNDO, saves_tip ? how.min_gain : least);
    if (!saves_tip || !gains_enough(s, tip, how.tip_kind, least)) return QW_OK;
    checkpoint_held(rules, s, HUMAN_ROLES, tip);
    if (!qw_sequence_find_snapshot(s, tip)) QW_TRY(qw_sequence_add_snapshot(s, tip, true, err));
    qw_sequence_plan_save(qw_sequence_find_snapshot(s, tip), how.tip_kind, false);
    return QW_OK;
}

bool qw_give_up_extra_snapshots(const qw_save_rules *rules, qw_sequence *s) {
    bool has_any = false;
    for (size_t i = 0; i < s->snapshots.count; i++) {
        unsigned roles = s->snapshots.items[i].roles;
        has_any |= roles && !(roles & QW_ROLE_UNDO);
    }
    if (!has_any) return false;
    if (can_save(rules, s)) save_held(s, HUMAN_ROLES, rules->policy.min_gain);
    qw_sequence_move_roles(s, QW_ALL_ROLES & ~QW_ROLE_UNDO, 0);
    return true;
}

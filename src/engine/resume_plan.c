#include "engine/resume_plan.h"

#include "engine/restore_task.h"

/* Of two equally deep points, one in an idle slot is better, as it needs no copy. */
static void offer(qw_resume_plan *best, qw_origin origin, qw_seq_slot *slot, size_t length,
                  size_t covered, bool ends_request) {
    bool ties = best->source && covered == best->covered && best->source->in_use && !slot->in_use;
    if (covered > best->covered || ties)
        *best = (qw_resume_plan){origin, covered, length, slot, length, ends_request};
}

static void search_slot(qw_seq_slot *slot, qw_goal goal, qw_resume_plan *best) {
    const qw_sequence *s = &slot->sequence;
    size_t agreement = qw_key_agreement(goal.key, 0, &s->key);
    size_t length = qw_sequence_length(s);
    if (s->has_state)
        offer(best, QW_FROM_TIP, slot, length, qw_goal_covered(goal, &s->key, length, agreement),
              !slot->in_use);
    for (size_t i = 0; i < s->snapshots.count; i++) {
        const qw_snapshot *snapshot = &s->snapshots.items[i];
        offer(best, QW_FROM_UNDO, slot, snapshot->tokens,
              qw_goal_covered(goal, &s->key, snapshot->tokens, agreement), snapshot->roles != 0);
    }
}

/* Finds a path that is deeper than `least`, and whose tokens leave the goal within the context. */
static size_t search_store(qw_store *store, qw_goal goal, size_t least, qw_path *path) {
    for (size_t most = goal.deepest;;) {
        qw_store_find(store, goal.key, least, most, path);
        if (path->count == 0) return 0;
        size_t covered = qw_key_tokens_within(goal.key, path->items[path->count - 1].end_byte);
        if (qw_path_end(path) + goal.key->tokens.count - covered <= goal.max_tokens) return covered;
        most = covered - 1;
    }
}

static qw_resume_plan plan_restore(const qw_slots *slots, const qw_path *path, size_t covered) {
    qw_resume_plan plan = {QW_FROM_DISK, covered, qw_path_end(path),
                           .checkpoint = path->items[path->count - 1]};
    size_t most_shared = 0;
    for (size_t i = 0; i < slots->count; i++) {
        qw_seq_slot *slot = slots->items[i];
        size_t shared =
            qw_slot_can_match(slot) ? qw_shared_checkpoints(&slot->sequence.path, path) : 0;
        if (shared <= most_shared) continue;
        most_shared = shared;
        plan.source = slot;
        plan.rows = path->items[shared - 1].end_token;
    }
    plan.read_bytes = plan.checkpoint.snapshot_bytes;
    for (size_t i = most_shared; i < path->count; i++)
        plan.read_bytes += path->items[i].segment_bytes;
    return plan;
}

qw_resume_plan qw_plan_resume(const qw_slots *slots, qw_goal goal, qw_path *path) {
    qw_resume_plan plan = {QW_FROM_NOTHING};
    if (!slots->rules.store) return plan;
    for (size_t i = 0; i < slots->count; i++)
        if (qw_slot_can_match(slots->items[i])) search_slot(slots->items[i], goal, &plan);
    size_t stored = search_store(slots->rules.store, goal, plan.covered, path);
    return stored > 0 ? plan_restore(slots, path, stored) : plan;
}

qw_divergence qw_find_slot_divergence(const qw_slots *slots, const qw_key *prompt) {
    qw_divergence best = {0};
    bool has_best = false;
    for (size_t i = 0; i < slots->count; i++) {
        if (!qw_slot_can_match(slots->items[i])) continue;
        qw_divergence d = qw_find_divergence(prompt, 0, &slots->items[i]->sequence.key);
        if (!has_best || d.token > best.token || (d.token == best.token && !d.broke)) best = d;
        has_best = true;
    }
    return best;
}

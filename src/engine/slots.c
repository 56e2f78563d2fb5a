#include "engine/slots.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"

/* When a victim is chosen, a conversation that goes on counts as this much more recent than a
 * prompt that may have been a one-off. */
#define CONVERSATION_BONUS_SECONDS 60.0
/* Someone who asked for a completion this recently is taken to be typing. */
#define TYPING_SECONDS 30.0
/* Snapshots that wait for the disk. A GPU's prefill outruns most disks, and its idle memory is of
 * no use to other programs. */
enum { MAX_QUEUED_SNAPSHOTS = 8, MAX_QUEUED_ON_IDLE_GPU = 64 };

qw_status qw_slots_init(qw_slots *slots, const qw_engine_config *config, qw_inbox *inbox,
                        qw_error *err) {
    *slots = (qw_slots){
        .config = config,
        .rules = {config->store, config->policy},
        .inbox = inbox,
        .max_count = qw_min(qw_max(config->budget.max_sequences, 1), QW_MAX_SEQUENCES),
    };
    return qw_workers_start(config->store ? 1 : 0, inbox, &slots->saver, err);
}

void qw_slots_free(qw_slots *slots) {
    qw_workers_stop(slots->saver);
    free(slots->parked.items);
}

void qw_slots_attach(qw_slots *slots, qw_backend *backend) {
    qw_device_attach(&slots->device, backend, &slots->config->budget, slots->rules.store != NULL);
    slots->changes++;
}

void qw_slots_note_change(qw_slots *slots) {
    slots->changes++;
}

/* Eviction must spare what a sequence's next checkpoint will build on. */
static void pin_paths(qw_slots *slots) {
    qw_digest ids[QW_MAX_SLOTS];
    size_t count = 0;
    for (size_t i = 0; i < slots->count; i++) {
        const qw_path *path = &slots->items[i]->sequence.path;
        if (path->count > 0) ids[count++] = path->items[path->count - 1].id;
    }
    if (slots->rules.store) qw_store_set_pins(slots->rules.store, slots, ids, count);
}

/* --- One slot --- */

qw_status qw_slots_open(qw_slots *slots, bool transient, qw_seq_slot **out, qw_error *err) {
    assert(slots->count < QW_MAX_SLOTS);
    qw_sequence sequence;
    QW_TRY(qw_sequence_open(&sequence, &slots->device, slots->config, transient, err));
    *out = slots->items[slots->count++] = qw_alloc(1, sizeof **out);
    **out = (qw_seq_slot){sequence, qw_store_known_epoch(slots->rules.store), .rest_at = HUGE_VAL};
    return QW_OK;
}

void qw_slots_close(qw_slots *slots, qw_seq_slot *slot) {
    size_t at = 0;
    while (slots->items[at] != slot) at++;
    slots->items[at] = slots->items[--slots->count];
    slots->changes += slot->used_at > 0; /* A start that opened it and gave up changed nothing. */
    pin_paths(slots);
    qw_sequence_close(&slot->sequence);
    free(slot);
}

bool qw_slot_is_settled(const qw_seq_slot *slot) {
    return !slot->must_retire && !qw_sequence_is_saving(&slot->sequence, SIZE_MAX);
}

bool qw_slot_can_match(const qw_seq_slot *slot) {
    /* Rounded rows whose checkpoints are gone could never be saved again. */
    const qw_sequence *s = &slot->sequence;
    return !slot->discarded && !slot->restoring && s->quality.lossy_end <= qw_path_end(&s->path);
}

static void tell_copies(qw_slots *slots, const qw_seq_slot *source, bool gave_up) {
    for (size_t i = 0; i < slots->count; i++)
        qw_sequence_follow_source(&slots->items[i]->sequence, &source->sequence, gave_up);
}

void qw_slots_discard(qw_slots *slots, qw_seq_slot *slot) {
    slot->discarded = true;
    slot->must_retire = false;
    qw_sequence_cancel_planned_saves(&slot->sequence);
    tell_copies(slots, slot, true);
    slots->changes++;
}

void qw_slots_claim(qw_slots *slots, qw_seq_slot *slot, qw_epoch epoch, bool restoring) {
    slot->in_use = true;
    slot->restoring = restoring;
    slot->leaving = slot->has_rested = false;
    slot->used_at = qw_now();
    slot->rest_at = HUGE_VAL;
    slot->epoch = qw_min(slot->epoch, epoch);
    if (!slots->rules.store || slot->epoch != qw_store_known_epoch(slots->rules.store))
        qw_slots_discard(slots, slot);
    slots->changes++;
    pin_paths(slots);
}

void qw_slots_release(qw_slots *slots, qw_seq_slot *slot, bool expects_follow_up) {
    slot->in_use = slot->restoring = false;
    slot->expects_follow_up = expects_follow_up;
    slot->used_at = qw_now();
    slot->rest_at = slot->used_at + slots->config->idle_seconds;
    slots->changes++;
}

bool qw_slots_are_saving(const qw_slots *slots) {
    for (size_t i = 0; i < slots->count; i++)
        if (qw_sequence_is_saving(&slots->items[i]->sequence, SIZE_MAX)) return true;
    return false;
}

/* Without memory for the tip's snapshot it is tried again, as long as other saves hold some. */
static void try_to_retire(qw_slots *slots, qw_seq_slot *slot) {
    qw_error ignored;
    qw_status st = qw_plan_retirement(&slots->rules, &slot->sequence, slot->retirement, &ignored);
    slot->must_retire = qw_is_out_of_memory(st) && qw_slots_are_saving(slots);
    slots->changes += !slot->must_retire;
}

void qw_slots_retire(qw_slots *slots, qw_seq_slot *slot, qw_save_kind tip_kind, size_t min_gain) {
    if (slot->discarded) return;
    /* Generated rows that a prefill computed again would round differently, so an agent's next
     * reply would depend on whether it had been displaced. */
    bool goes_on = slot->sequence.continued || slot->expects_follow_up;
    slot->retirement =
        (qw_retirement){tip_kind, min_gain,
                        .keeps_generated = goes_on && !slots->device.backend->phases_round_alike};
    try_to_retire(slots, slot);
}

void qw_slots_displace(qw_slots *slots, qw_seq_slot *slot, qw_save_kind tip_kind, size_t min_gain) {
    if (!slot->leaving) qw_slots_retire(slots, slot, tip_kind, min_gain);
    slot->leaving = true;
}

/* --- Choosing a victim --- */

static double worth(const qw_seq_slot *slot) {
    const qw_sequence *s = &slot->sequence;
    if (slot->leaving || !qw_slot_can_match(slot) || (!s->has_state && s->snapshots.count == 0))
        return -HUGE_VAL;
    bool goes_on = s->continued || slot->expects_follow_up;
    return slot->used_at + (goes_on ? CONVERSATION_BONUS_SECONDS : 0);
}

static qw_seq_slot *less_worth(qw_seq_slot *victim, qw_seq_slot *slot) {
    return !slot->in_use && (!victim || worth(slot) < worth(victim)) ? slot : victim;
}

/* The idle slot that is least worth keeping, other than `spared`; or NULL. */
static qw_seq_slot *find_victim(const qw_slots *slots, const qw_seq_slot *spared) {
    qw_seq_slot *victim = NULL;
    for (size_t i = 0; i < slots->count; i++)
        if (slots->items[i] != spared) victim = less_worth(victim, slots->items[i]);
    return victim;
}

qw_slot_usage qw_slots_usage(const qw_slots *slots, bool transient) {
    qw_slot_usage usage = {.limit = transient ? QW_TRANSIENT_SLOTS : slots->max_count};
    for (size_t i = 0; i < slots->count; i++) {
        qw_seq_slot *slot = slots->items[i];
        if (slot->sequence.transient != transient) continue;
        usage.count++;
        usage.in_use += slot->in_use;
        usage.victim = less_worth(usage.victim, slot);
    }
    return usage;
}

/* Returns false if the slot is still being saved. */
static bool save_and_close(qw_slots *slots, qw_seq_slot *slot) {
    qw_slots_displace(slots, slot, QW_SAVE_TIP, slots->rules.policy.min_gain);
    if (!qw_slot_is_settled(slot)) return false;
    qw_slots_close(slots, slot);
    return true;
}

static int least_worth_first(const void *a, const void *b) {
    double x = worth(*(qw_seq_slot *const *)a);
    double y = worth(*(qw_seq_slot *const *)b);
    return (x > y) - (x < y);
}

static void close_surplus(qw_slots *slots) {
    size_t count = qw_slots_usage(slots, false).count;
    if (count <= slots->max_count) return;
    qw_seq_slot *idle[QW_MAX_SLOTS];
    size_t idle_count = 0;
    for (size_t i = 0; i < slots->count; i++)
        if (!slots->items[i]->in_use && !slots->items[i]->sequence.transient)
            idle[idle_count++] = slots->items[i];
    qsort(idle, idle_count, sizeof(qw_seq_slot *), least_worth_first);
    for (size_t i = 0; i < qw_min(idle_count, count - slots->max_count); i++)
        save_and_close(slots, idle[i]);
}

/* --- Between batches --- */

static void end_save(qw_slots *slots, qw_seq_slot *slot) {
    qw_save_task *task = slot->save_task;
    qw_device_check(&slots->device, task->status, &task->error);
    const qw_path *path = &task->path;
    if (path->count > 0 && path->items[path->count - 1].kind == QW_SAVE_PARKED)
        QW_PUSH(&slots->parked, path->items[path->count - 1]);
    qw_sequence_end_saves(&slot->sequence, &task->path, task->status != QW_OK);
    tell_copies(slots, slot, task->status != QW_OK);
    qw_save_task_free(task);
    slot->save_task = NULL;
    slots->changes++;
    pin_paths(slots);
}

void qw_slots_collect(qw_slots *slots) {
    for (qw_task *task; (task = qw_workers_take(slots->saver));) {
        size_t at = 0;
        while ((qw_task *)slots->items[at]->save_task != task) at++;
        end_save(slots, slots->items[at]);
    }
    qw_epoch epoch = qw_store_known_epoch(slots->rules.store);
    for (size_t i = 0; i < slots->count; i++) {
        qw_seq_slot *slot = slots->items[i];
        if (!slot->discarded && (slot->epoch != epoch || slots->device.is_lost))
            qw_slots_discard(slots, slot);
    }
}

/* Saves and shrinks an idle slot. It comes round once more, in case the write failed. */
static void rest(qw_slots *slots, qw_seq_slot *slot, double now) {
    if (!slot->must_retire) {
        slot->retirement =
            (qw_retirement){QW_SAVE_TIP, slots->rules.policy.min_gain, .optional = true};
        try_to_retire(slots, slot);
    }
    qw_device_shrink(&slots->device, slot->sequence.handle, 0);
    qw_device_close_spares(&slots->device);
    bool is_done = slot->has_rested && qw_store_is_healthy(slots->rules.store);
    slot->rest_at = is_done ? HUGE_VAL : now + slots->config->idle_seconds;
    slot->has_rested = true;
}

static void begin_save(qw_slots *slots, qw_seq_slot *slot) {
    slot->save_task =
        qw_save_task_create(&slots->rules, &slot->sequence, slot->epoch, slots->inbox);
    qw_sequence_begin_saves(&slot->sequence);
    qw_workers_give(slots->saver, &slot->save_task->task);
}

double qw_slots_maintain(qw_slots *slots) {
    double now = qw_now();
    double next = HUGE_VAL;
    close_surplus(slots);
    for (size_t i = slots->count; i-- > 0;) {
        qw_seq_slot *slot = slots->items[i];
        if (slot->discarded) {
            if (!slot->in_use && !slot->save_task) qw_slots_close(slots, slot);
            continue;
        }
        if (slot->must_retire) try_to_retire(slots, slot);
        if (now >= slot->rest_at) rest(slots, slot, now);
        if (!slot->save_task && !slot->sequence.awaited.source &&
            qw_sequence_is_saving(&slot->sequence, SIZE_MAX))
            begin_save(slots, slot);
        next = fmin(next, slot->rest_at);
    }
    return next;
}

void qw_slots_update_paths(qw_slots *slots) {
    for (size_t i = 0; i < slots->count; i++)
        if (qw_slot_can_match(slots->items[i]))
            qw_sequence_update_path(&slots->items[i]->sequence, slots->rules.store, false);
}

void qw_slots_unpark(qw_slots *slots, size_t index) {
    qw_store_unpark(slots->rules.store, slots->parked.items[index].id);
    slots->parked.items[index] = slots->parked.items[--slots->parked.count];
    qw_slots_update_paths(slots);
    pin_paths(slots);
}

bool qw_slots_expect_transient(const qw_slots *slots) {
    for (size_t i = 0; i < slots->count; i++)
        if (slots->items[i]->sequence.transient && !slots->items[i]->in_use &&
            qw_now() < slots->items[i]->used_at + TYPING_SECONDS)
            return true;
    return false;
}

static size_t queued_snapshots(const qw_sequence *s) {
    size_t queued = 0;
    for (size_t i = 0; i < s->snapshots.count; i++) queued += s->snapshots.items[i].roles == 0;
    return queued;
}

bool qw_slots_may_queue(const qw_slots *slots, const qw_seq_slot *slot) {
    /* A long prompt that outruns the disk must not hold up the replies. */
    if (queued_snapshots(&slot->sequence) == 0) return true;
    size_t queued = 0;
    for (size_t i = 0; i < slots->count; i++)
        queued += queued_snapshots(&slots->items[i]->sequence);
    const qw_device *device = &slots->device;
    if (!device->budget.system_root && device->used_bytes < device->total_bytes / 2)
        return queued < MAX_QUEUED_ON_IDLE_GPU;
    return queued < qw_min(slots->max_count + 2, MAX_QUEUED_SNAPSHOTS);
}

static void await_saves(qw_slots *slots) {
    for (;;) {
        qw_slots_collect(slots);
        qw_slots_maintain(slots);
        if (!qw_slots_are_saving(slots)) return;
        qw_inbox_wait(slots->inbox, qw_now() + 1);
        qw_inbox_serve(slots->inbox, 1);
    }
}

void qw_slots_detach(qw_slots *slots, bool saves_all) {
    qw_store *store = slots->rules.store;
    await_saves(slots);
    if (store) {
        qw_store_flush(store);
        qw_store_refresh(store, true);
        qw_slots_collect(slots);
    }
    double latest = 0;
    for (size_t i = 0; i < slots->count; i++)
        if (!slots->items[i]->sequence.transient) latest = fmax(latest, slots->items[i]->used_at);
    while (slots->count > 0) {
        /* The latest prompt may be the start of a conversation. Older ones that never went on are
         * only worth what they would be worth when displaced. */
        qw_seq_slot *slot = find_victim(slots, NULL);
        bool matters = saves_all || slot->used_at == latest || slot->sequence.continued ||
                       slot->expects_follow_up;
        slot->rest_at = HUGE_VAL;
        if (store) qw_sequence_update_path(&slot->sequence, store, true);
        qw_slots_retire(slots, slot, QW_SAVE_TIP, matters ? 1 : slots->rules.policy.min_gain);
        size_t count = slots->count;
        await_saves(slots);
        if (slots->count == count) qw_slots_close(slots, slot);
    }
    if (store) qw_store_rest(store);
    qw_device_detach(&slots->device);
}

/* --- Making room --- */

bool qw_slots_could_fit(const qw_slots *slots, size_t bytes) {
    for (size_t i = 0; i < slots->count; i++) {
        const qw_sequence *s = &slots->items[i]->sequence;
        if (!slots->items[i]->in_use) continue;
        size_t counted_rows = 0;
        for (size_t j = 0; j < i; j++)
            if (slots->items[j]->in_use)
                counted_rows =
                    qw_max(counted_rows, qw_device_shared_rows(s->device, s->handle,
                                                               slots->items[j]->sequence.handle));
        bytes += qw_sequence_bytes(s) - counted_rows * slots->device.row_bytes;
    }
    return bytes <= slots->device.total_bytes - slots->device.saving_bytes;
}

qw_room_answer qw_slots_free_memory(qw_slots *slots, const qw_seq_slot *spared) {
    bool freed = false;
    for (size_t i = 0; i < slots->count; i++)
        if (!slots->items[i]->in_use)
            freed |= qw_device_shrink(&slots->device, slots->items[i]->sequence.handle, 0);
    if (freed) return QW_ROOM_MADE;
    qw_seq_slot *victim = find_victim(slots, spared);
    if (victim) return save_and_close(slots, victim) ? QW_ROOM_MADE : QW_ROOM_LATER;
    if (qw_slots_are_saving(slots)) return QW_ROOM_LATER;
    for (size_t i = 0; i < slots->count; i++) {
        qw_seq_slot *slot = slots->items[i];
        if (slot != spared && qw_slot_can_match(slot) &&
            qw_give_up_extra_snapshots(&slots->rules, &slot->sequence))
            return QW_ROOM_MADE;
    }
    return QW_ROOM_NONE;
}

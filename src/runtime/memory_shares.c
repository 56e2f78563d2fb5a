#include "runtime/memory_shares.h"

/* The models in one kind of memory. */
typedef struct {
    const qw_memory_demand *demands;
    qw_memory_share *shares;
    size_t count;
    bool dedicated;
} room;

static bool is_in(room r, size_t i) {
    return r.demands[i].dedicated == r.dedicated;
}

static size_t minus(size_t a, size_t b) {
    return a - qw_min(a, b);
}

/* Of the models that swap, taken as one: the largest loaded, and the others unloaded. */
static qw_memory_demand swapped_demand(room r) {
    qw_memory_demand all = {0};
    for (size_t i = 0; i < r.count; i++) {
        const qw_memory_demand *d = &r.demands[i];
        if (!is_in(r, i) || !r.shares[i].swaps) continue;
        all.least_bytes = qw_max(all.least_bytes, d->least_bytes - d->kept_bytes);
        all.full_bytes = qw_max(all.full_bytes, d->full_bytes - d->kept_bytes);
        all.kept_bytes += d->kept_bytes;
    }
    all.least_bytes += all.kept_bytes;
    all.full_bytes += all.kept_bytes;
    return all;
}

static qw_memory_demand total_demand(room r) {
    qw_memory_demand all = swapped_demand(r);
    all.limit_bytes = SIZE_MAX;
    for (size_t i = 0; i < r.count; i++) {
        if (!is_in(r, i)) continue;
        all.limit_bytes = qw_min(all.limit_bytes, r.demands[i].limit_bytes);
        if (r.shares[i].swaps) continue;
        all.least_bytes += r.demands[i].least_bytes;
        all.full_bytes += r.demands[i].full_bytes;
    }
    return all;
}

/* Makes the smallest model that swaps stay loaded, if it fits or is the last. */
static bool keep_one_loaded(room r, bool always_swap) {
    size_t smallest = 0;
    size_t swapping = 0;
    for (size_t i = 0; i < r.count; i++) {
        if (!is_in(r, i) || !r.shares[i].swaps) continue;
        if (swapping++ == 0 || r.demands[i].least_bytes < r.demands[smallest].least_bytes)
            smallest = i;
    }
    if (swapping == 0) return false;
    r.shares[smallest].swaps = false;
    qw_memory_demand total = total_demand(r);
    r.shares[smallest].swaps =
        swapping > 1 && (always_swap || total.least_bytes > total.limit_bytes);
    return !r.shares[smallest].swaps;
}

static size_t portion(size_t bytes, size_t part, size_t whole) {
    return whole ? (size_t)((double)bytes * ((double)part / (double)whole)) : 0;
}

/* Spare memory first lengthens the contexts. Beyond that it goes by size, for more sequences. */
static size_t bytes_for(qw_memory_demand d, qw_memory_demand total) {
    if (total.least_bytes > total.limit_bytes) return total.limit_bytes;
    if (total.full_bytes <= total.limit_bytes)
        return d.full_bytes +
               portion(total.limit_bytes - total.full_bytes, d.full_bytes, total.full_bytes);
    return d.least_bytes + portion(total.limit_bytes - total.least_bytes,
                                   d.full_bytes - d.least_bytes,
                                   total.full_bytes - total.least_bytes);
}

static void share_room(room r, bool always_swap) {
    while (keep_one_loaded(r, always_swap)) continue;
    qw_memory_demand total = total_demand(r);
    qw_memory_demand swapped = swapped_demand(r);
    for (size_t i = 0; i < r.count; i++) {
        if (!is_in(r, i)) continue;
        const qw_memory_demand *d = &r.demands[i];
        size_t bytes = r.shares[i].swaps
                           ? minus(bytes_for(swapped, total), swapped.kept_bytes - d->kept_bytes)
                           : bytes_for(*d, total);
        r.shares[i].limit_bytes = d->limit_bytes - minus(total.limit_bytes, bytes);
    }
}

void qw_share_memory(const qw_memory_demand *demands, size_t count, bool always_swap,
                     qw_memory_share *shares) {
    for (size_t i = 0; i < count; i++) shares[i] = (qw_memory_share){.swaps = true};
    share_room((room){demands, shares, count, false}, always_swap);
    share_room((room){demands, shares, count, true}, always_swap);
}

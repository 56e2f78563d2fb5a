#include "chat/change_watch.h"

#include <pthread.h>
#include <stdlib.h>

#include "chat/digests.h"

enum { MAX_PROMPTS = 32, MAX_LINES = 256 };
#define MAX_PROMPT_BYTES (16 * QW_MIB) /* Of all prompts together. */

typedef struct {
    qw_buf text;
    qw_digest *messages;
    size_t message_count;
    size_t replies_end; /* One past the last assistant message that another message follows. */
} recent_prompt;

struct qw_change_watch {
    pthread_mutex_t lock;
    uint64_t epoch;
    recent_prompt prompts[MAX_PROMPTS]; /* Oldest first. */
    size_t prompt_count, prompt_bytes;
    struct {
        uint64_t hash;
        unsigned count;
    } lines[MAX_LINES];
    size_t next_line;
};

static size_t bytes_of(const recent_prompt *p) {
    return p->text.size + p->message_count * sizeof *p->messages;
}

static void remove_prompt(qw_change_watch *watch, size_t index) {
    recent_prompt *p = &watch->prompts[index];
    watch->prompt_bytes -= bytes_of(p);
    qw_buf_free(&p->text);
    free(p->messages);
    memmove(p, p + 1, (--watch->prompt_count - index) * sizeof *p);
}

static void forget(qw_change_watch *watch) {
    while (watch->prompt_count > 0) remove_prompt(watch, watch->prompt_count - 1);
    memset(watch->lines, 0, sizeof watch->lines);
}

qw_change_watch *qw_change_watch_create(void) {
    qw_change_watch *watch = qw_alloc(1, sizeof *watch);
    pthread_mutex_init(&watch->lock, NULL);
    return watch;
}

void qw_change_watch_free(qw_change_watch *watch) {
    forget(watch);
    pthread_mutex_destroy(&watch->lock);
    free(watch);
}

void qw_change_watch_advance(qw_change_watch *watch, uint64_t epoch) {
    pthread_mutex_lock(&watch->lock);
    if (epoch > watch->epoch) {
        watch->epoch = epoch;
        forget(watch);
    }
    pthread_mutex_unlock(&watch->lock);
}

/* Fills in everything but the text. */
static recent_prompt summarize(const qw_conversation *c) {
    recent_prompt p = {.messages = qw_alloc(c->messages.count, sizeof(qw_digest)),
                       .message_count = c->messages.count};
    for (size_t i = 0; i < c->messages.count; i++) {
        p.messages[i] = qw_digest_message(&c->messages.items[i]);
        if (c->messages.items[i].role == QW_ASSISTANT && i + 1 < c->messages.count)
            p.replies_end = i + 1;
    }
    return p;
}

/* Whether `later` has the messages of `earlier` from `first` on, at the same positions. */
static bool repeats(const recent_prompt *later, const recent_prompt *earlier, size_t first) {
    return first <= earlier->message_count && earlier->message_count <= later->message_count &&
           memcmp(later->messages + first, earlier->messages + first,
                  (earlier->message_count - first) * sizeof(qw_digest)) == 0;
}

void qw_change_watch_add_prompt(qw_change_watch *watch, const qw_conversation *c,
                                const qw_prompt *prompt) {
    recent_prompt p = summarize(c);
    pthread_mutex_lock(&watch->lock);
    size_t bytes = bytes_of(&p) + prompt->text.size;
    if (prompt->epoch < watch->epoch || p.replies_end == 0 || bytes > MAX_PROMPT_BYTES / 4) {
        free(p.messages);
    } else {
        for (size_t i = watch->prompt_count; i > 0; i--)
            if (repeats(&p, &watch->prompts[i - 1], 0)) remove_prompt(watch, i - 1);
        while (watch->prompt_count == MAX_PROMPTS || watch->prompt_bytes + bytes > MAX_PROMPT_BYTES)
            remove_prompt(watch, 0);
        qw_buf_append(&p.text, qw_buf_str(&prompt->text));
        watch->prompts[watch->prompt_count++] = p;
        watch->prompt_bytes += bytes;
    }
    pthread_mutex_unlock(&watch->lock);
}

void qw_change_watch_earlier_text(qw_change_watch *watch, const qw_conversation *c,
                                  const qw_prompt *prompt, size_t offset, size_t first_message,
                                  size_t max_bytes, qw_buf *out) {
    recent_prompt now = summarize(c);
    pthread_mutex_lock(&watch->lock);
    for (size_t i = watch->prompt_count; i > 0 && offset <= prompt->text.size; i--) {
        const recent_prompt *p = &watch->prompts[i - 1];
        if (p->replies_end <= first_message || !repeats(&now, p, first_message) ||
            p->text.size <= offset || memcmp(p->text.data, prompt->text.data, offset) != 0)
            continue;
        size_t end = qw_min(p->text.size, offset + max_bytes);
        qw_buf_append(out, qw_str_slice(qw_buf_str(&p->text), offset, end));
        break;
    }
    pthread_mutex_unlock(&watch->lock);
    free(now.messages);
}

unsigned qw_change_watch_count_line(qw_change_watch *watch, uint64_t epoch, qw_str pattern) {
    uint64_t hash = qw_checksum(pattern.data, pattern.size, 0).words[0];
    unsigned count = 0;
    pthread_mutex_lock(&watch->lock);
    if (epoch >= watch->epoch) {
        size_t at = 0;
        while (at < MAX_LINES && watch->lines[at].hash != hash) at++;
        if (at == MAX_LINES) {
            at = watch->next_line++ % MAX_LINES;
            watch->lines[at].hash = hash;
            watch->lines[at].count = 0;
        }
        count = ++watch->lines[at].count;
    }
    pthread_mutex_unlock(&watch->lock);
    return count;
}

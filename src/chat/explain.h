/* explain.h: says where and why a prompt parted from what was computed before. */
#pragma once
#include <pthread.h>

#include "prompt/conversation.h"
#include "prompt/prompt.h"

/* Remembers lines of the opening that changed lately. Thread-safe; init `lock`, zero the rest. */
typedef struct {
    pthread_mutex_t lock;
    struct {
        uint64_t hash;
        unsigned count;
    } lines[16];
    size_t next;
} qw_change_watch;

typedef struct {
    const char *cause; /* NULL if the match did not break. */
    qw_buf place;      /* Such as "message 3 (user)"; may be empty. */
    qw_buf before;     /* The last text that both have. */
    qw_buf had, got;   /* How the known sequence and the prompt go on. */
    qw_buf detail;     /* The token, the place, both texts and the cause, in short. */
    qw_buf advice;     /* A --drop-line, the second time that the same line changed. */
} qw_explanation;

qw_explanation qw_explain(const qw_conversation *conversation, const qw_prompt *prompt,
                          const qw_divergence *divergence, qw_change_watch *watch);
void qw_explanation_free(qw_explanation *explanation);

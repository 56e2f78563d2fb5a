/* explain.h: says where and why a prompt stopped matching the cache. */
#pragma once
#include "chat/change_watch.h"

typedef struct {
    const char *cause; /* NULL if the prompt did not diverge; the texts are then empty. */
    qw_buf place;      /* Such as "message 3 (user)"; may be empty. */
    qw_buf before;     /* The end of the text that matched. */
    qw_buf had;        /* What followed it before. Empty if that may be another conversation's. */
    qw_buf got;        /* What follows it in this prompt. */
    qw_buf advice;     /* Suggests a --drop-line; may be empty. */
    /* For the log only, since it quotes the cached text whoever sent it: the token, the place, both
     * texts and the cause. */
    qw_buf detail;

    size_t reread_tokens; /* Of earlier turns, if a hit computed many of them; otherwise 0. */
    const char *reread_cause;
} qw_explanation;

/* `first_proven` is the first message that has a call id of ours, or SIZE_MAX. */
qw_explanation qw_explain(const qw_conversation *conversation, const qw_prompt *prompt,
                          const qw_outcome *outcome, size_t first_proven, qw_change_watch *watch);
void qw_explanation_free(qw_explanation *explanation);

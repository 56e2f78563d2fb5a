/* report.h: the log line and the observer's report for a job that has ended. */
#pragma once
#include "chat/explain.h"

/* The first four equal the values of qw_finish. */
typedef enum {
    QW_ENDED_BY_MODEL,
    QW_ENDED_BY_STOP_STRING,
    QW_ENDED_WITH_CALLS,
    QW_ENDED_BY_LENGTH,
    QW_ENDED_BY_CANCEL,
    QW_ENDED_IN_ERROR,
    QW_ENDINGS,
} qw_ending;

typedef struct {
    const qw_outcome *outcome;
    bool ahead;     /* It prefilled the next prompt, for no client. Nothing below is set then. */
    uint64_t epoch; /* The store's when the request arrived. A clear ends it. */
    const char *id;
    const char *model;     /* NULL if the server has only one. */
    uint64_t conversation; /* For qw_chat_forget_conversation; 0 if there is nothing to forget. */
    bool forgotten;        /* Its conversation was, while it ran. */
    qw_ending ending;
    bool repeated; /* Every message was cached, as in a retry. */
    const qw_explanation *why;
} qw_report;

/* Called for every job on the thread that ends it, before the client gets the reply's end. */
typedef struct {
    void (*ended)(void *context, const qw_report *report);
    void *context;
} qw_observer;

/* Writes the log's line, and tells the observer. */
void qw_report_publish(const qw_report *report, qw_observer observer);

const char *qw_ending_name(qw_ending ending);
const char *qw_origin_name(qw_origin origin);

/* client.h: talking to qwarm, or to any server of the OpenAI API. */
#pragma once
#include "base/json.h"

typedef struct {
    char *url;           /* Without /v1 or a final slash. */
    const char *api_key; /* Borrowed, or NULL. */
    char *model;         /* The first that the server lists. */
    size_t context;      /* 0 if the server does not say. */
    size_t max_num_seqs; /* The conversations that it keeps in memory; likewise. */

    /* Optional. Called at least once a second during a request; false ends it with QW_CANCELLED. */
    bool (*tick)(void *context);
    void *tick_context;
} qw_client;

/* Asks the server for its model, and waits while it loads. `url` may lack its scheme and may end in
 * /v1. QW_UNAVAILABLE if nothing listens there. Close the client even after a failure. */
QW_MUST_USE qw_status qw_client_open(qw_client *client, const char *url, const char *api_key,
                                     qw_error *err);
void qw_client_close(qw_client *client);

/* Called for each non-empty piece of a reply. */
typedef void qw_piece_fn(void *context, qw_str text, bool reasoning);

typedef struct {
    size_t prompt_tokens, cached_tokens, generated_tokens; /* As the server's usage has them. */
    bool cut_short;
    /* From the request's start to the first piece, the last piece and the end of the stream. All
     * are equal for an empty reply. */
    double first_seconds, last_seconds, end_seconds;
} qw_answer;

/* Streams a chat completion. `messages` is JSON objects with commas between them, and `settings`
 * further members of the request, each after a comma. */
QW_MUST_USE qw_status qw_client_chat(const qw_client *client, qw_str messages, const char *settings,
                                     qw_piece_fn *take, void *context, qw_answer *out,
                                     qw_error *err);

/* Appends a message to such a list. `reasoning` may be empty. */
void qw_messages_add(qw_buf *messages, const char *role, qw_str text, qw_str reasoning);

/* client.h: talking to qwarm, or to any server of the OpenAI API. */
#pragma once
#include "base/json.h"
#include "base/memory.h"

typedef struct {
    char *url;           /* Without /v1 or a final slash. */
    const char *api_key; /* Borrowed, or NULL. */
    bool is_local;       /* The last call reached this machine. */
    qw_json *listing;    /* The answer of /v1/models. */
    qw_names models;     /* The names in it. */
    const char *model;   /* The one that is asked; at first the first. */
    size_t model_index;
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

/* The steps of qw_client_open, without the waiting: QW_BUSY while the server loads. */
qw_client qw_client_at(const char *url, const char *api_key);
QW_MUST_USE qw_status qw_client_list_models(qw_client *client, qw_error *err);

/* A model's index, as the server would find it. The error lists the names. */
QW_MUST_USE qw_status qw_client_find_model(const qw_client *client, const char *name, size_t *index,
                                           qw_error *err);
/* Sets the model that is asked. NULL leaves it. */
QW_MUST_USE qw_status qw_client_choose_model(qw_client *client, const char *name, qw_error *err);

/* What /v1/models says of a model. A context of 0 is unknown. */
const qw_json *qw_client_describe_model(const qw_client *client, size_t index);
size_t qw_client_context_of(const qw_client *client, size_t index);

/* A GET, or with a body a POST, that is answered with JSON. */
QW_MUST_USE qw_status qw_client_call(qw_client *client, const char *path, const qw_buf *body,
                                     qw_json **out, qw_error *err);

/* A whole number in an answer; 0 if it is absent. */
size_t qw_answer_count(const qw_json *object, const char *key);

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

#include "cli/bench/probe.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"

enum {
    LINE_WORDS = 12,
    FEW_WORDS = 16,
    MORE_WORDS = 208,
    FOLLOW_UP_TOKENS = 32,
    OTHER_TOKENS = 256
};

/* Adds a message of random words, so that no cache holds even its first line. */
static void add_prose(qw_buf *messages, size_t words) {
    static const char *const WORDS[] = {
        "the",  "of",    "and",   "to",    "in",    "is",    "that",  "for",   "on",    "with",
        "as",   "at",    "by",    "from",  "this",  "not",   "have",  "one",   "all",   "can",
        "file", "test",  "build", "cache", "model", "token", "state", "value", "error", "line",
        "read", "write", "check", "time",  "first", "next",  "list",  "name",  "call",  "type"};
    uint64_t seed = qw_entropy();
    qw_buf text = {0};
    for (size_t i = 1; i <= words; i++) {
        qw_buf_puts(&text, WORDS[qw_random_next(&seed) % QW_COUNT(WORDS)]);
        if (i < words) qw_buf_putc(&text, i % LINE_WORDS ? ' ' : '\n');
    }
    qw_messages_add(messages, "user", qw_buf_str(&text), QW_STR(""));
    qw_buf_free(&text);
}

static size_t words_for(const qw_probe *probe, double tokens) {
    return (size_t)fmax(1, tokens / probe->tokens_per_word);
}

static bool show_waiting(void *context) {
    qw_probe *probe = context;
    qw_meter_wait(&probe->meter, probe->doing);
    return true;
}

static void keep_text(void *reply, qw_str text, bool reasoning) {
    if (!reasoning) qw_buf_append(reply, text);
}

/* Adds the reply to the messages. */
static qw_status ask(qw_probe *probe, qw_buf *messages, size_t reply_tokens, qw_answer *out,
                     qw_error *err) {
    char settings[200];
    snprintf(settings, sizeof settings,
             ",\"max_tokens\":%zu,\"ignore_eos\":true,\"temperature\":1,"
             "\"chat_template_kwargs\":{\"enable_thinking\":false}",
             reply_tokens);
    qw_buf reply = {0};
    qw_status st =
        qw_client_chat(&probe->client, qw_buf_str(messages), settings, keep_text, &reply, out, err);
    qw_meter_clear(&probe->meter);
    qw_messages_add(messages, "assistant", qw_buf_str(&reply), QW_STR(""));
    qw_buf_free(&reply);
    if (st == QW_OK && out->prompt_tokens == 0)
        return QW_FAIL(err, QW_UNSUPPORTED, "%s reports no usage in a stream", probe->client.url);
    return st;
}

static qw_status ask_in_new_chat(qw_probe *probe, size_t words, size_t reply_tokens, qw_answer *out,
                                 qw_error *err) {
    qw_buf messages = {0};
    add_prose(&messages, words);
    qw_status st = ask(probe, &messages, reply_tokens, out, err);
    qw_buf_free(&messages);
    return st;
}

static void announce(qw_probe *probe, const char *what, size_t size) {
    snprintf(probe->doing, sizeof probe->doing, "%.60s: %s, %zu tokens", probe->label, what, size);
}

qw_status qw_probe_open(qw_probe *probe, const char *url, const char *api_key, const char *model,
                        qw_error *err) {
    size_t label_size = strcspn(url, "=:/");
    bool labelled = url[label_size] == '=';
    *probe = (qw_probe){0};
    QW_TRY(qw_client_open(&probe->client, labelled ? url + label_size + 1 : url, api_key, err));
    probe->label = labelled ? qw_format("%.*s", (int)label_size, url)
                            : qw_strdup(strstr(probe->client.url, "://") + strlen("://"));
    /* Other servers take names that they do not list. */
    if (qw_client_choose_model(&probe->client, model, err) != QW_OK) probe->client.model = model;
    probe->client.tick = show_waiting;
    probe->client.tick_context = probe;
    announce(probe, "warming up", MORE_WORDS);
    qw_answer few;
    qw_answer more;
    QW_TRY(ask_in_new_chat(probe, FEW_WORDS, 2, &few, err));
    QW_TRY(ask_in_new_chat(probe, MORE_WORDS, 2, &more, err));
    if (more.prompt_tokens <= few.prompt_tokens)
        return QW_FAIL(err, QW_CORRUPT, "the usage that %s reports does not grow with the prompt",
                       probe->client.url);
    probe->tokens_per_word =
        (double)(more.prompt_tokens - few.prompt_tokens) / (MORE_WORDS - FEW_WORDS);
    probe->template_tokens = (double)few.prompt_tokens - (double)FEW_WORDS * probe->tokens_per_word;
    return QW_OK;
}

void qw_probe_close(qw_probe *probe) {
    qw_client_close(&probe->client);
    free(probe->label);
}

qw_status qw_probe_speeds(qw_probe *probe, size_t size, size_t reply_tokens, qw_reading *out,
                          qw_error *err) {
    qw_answer a;
    announce(probe, "a new prompt", size);
    QW_TRY(ask_in_new_chat(probe, words_for(probe, (double)size - probe->template_tokens),
                           reply_tokens, &a, err));
    double computed = (double)(a.prompt_tokens - qw_min(a.cached_tokens, a.prompt_tokens));
    double window = a.last_seconds - a.first_seconds;
    bool decoded = window > 0 && a.generated_tokens > 1;
    *out = (qw_reading){
        a.prompt_tokens,
        {computed / a.first_seconds,
         decoded ? (double)(a.generated_tokens - 1) / window : (double)NAN, a.first_seconds},
        {a.cached_tokens, a.cached_tokens, a.cached_tokens},
    };
    return QW_OK;
}

/* A server may keep a conversation that goes on in preference to any one-off prompt, so this one
 * has a follow-up. */
static qw_status hold_other_conversation(qw_probe *probe, qw_error *err) {
    qw_buf messages = {0};
    qw_status st = QW_OK;
    for (size_t turn = 0; turn < 2 && st == QW_OK; turn++) {
        qw_answer ignored;
        add_prose(&messages, words_for(probe, turn ? FOLLOW_UP_TOKENS : OTHER_TOKENS));
        st = ask(probe, &messages, 1, &ignored, err);
    }
    qw_buf_free(&messages);
    return st;
}

/* Starts as many other conversations as the server keeps in memory. */
static qw_status displace(qw_probe *probe, qw_error *err) {
    for (size_t i = 0; i < qw_max(probe->client.max_num_seqs, 1); i++)
        QW_TRY(hold_other_conversation(probe, err));
    return QW_OK;
}

qw_status qw_probe_resumes(qw_probe *probe, size_t size, size_t reply_tokens, qw_reading *out,
                           qw_error *err) {
    static const char *const TURNS[QW_PROBE_VALUES] = {"cold", "live", "displaced"};
    qw_buf messages = {0};
    qw_status st = QW_OK;
    for (size_t turn = 0; turn < QW_PROBE_VALUES && st == QW_OK; turn++) {
        qw_answer a = {0};
        announce(probe, TURNS[turn], size);
        if (turn == 2) st = displace(probe, err);
        add_prose(&messages, words_for(probe, turn ? (double)FOLLOW_UP_TOKENS
                                                   : (double)size - probe->template_tokens));
        if (st == QW_OK) st = ask(probe, &messages, reply_tokens, &a, err);
        if (turn == 0) out->prompt_tokens = a.prompt_tokens;
        out->values[turn] = a.first_seconds;
        out->cached_tokens[turn] = a.cached_tokens;
    }
    qw_buf_free(&messages);
    return st;
}

/* qwarm chat */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/server.h"
#include "cli/signals.h"
#include "cli/terminal.h"

#define KEYS                                                                                       \
    "  Ctrl-C         interrupts a reply, or drops the line\n"                                     \
    "  Ctrl-D, /exit  ends the chat\n"                                                             \
    "  \"\"\"            alone on a line, starts and ends a message of several lines\n"            \
    "  /clear         starts a new conversation\n"                                                 \
    "  /think         turns reasoning on, and /nothink off"

typedef struct {
    qw_client *client;
    qw_terminal *terminal;
    qw_buf messages;
    size_t system_bytes; /* The part of `messages` that /clear keeps. */
    const char *settings;
    qw_buf text, reasoning; /* Of the reply so far. */
} dialogue;

static bool is_wanted(void *context) {
    return !qw_terminal_interrupted();
}

/* Reasoning is only shown on a terminal, so that a pipe gets just the answer. */
static void show_piece(void *context, qw_str text, bool reasoning) {
    dialogue *d = context;
    bool interactive = qw_terminal_is_interactive(d->terminal);
    if (interactive && !reasoning && d->text.size == 0 && d->reasoning.size > 0)
        qw_terminal_show(QW_STR("\n\n"), false);
    qw_buf_append(reasoning ? &d->reasoning : &d->text, text);
    if (interactive || !reasoning) qw_terminal_show(text, reasoning);
}

static void show_ending(qw_status st, const qw_answer *a, const qw_error *err) {
    qw_buf line = {0};
    double window = a->last_seconds - a->first_seconds;
    qw_buf_puts(&line, "[");
    if (st == QW_OK)
        qw_buf_printf(&line, "%zu of %zu tokens reused, first token in %.2f s", a->cached_tokens,
                      a->prompt_tokens, a->first_seconds);
    else
        qw_buf_puts(&line, err->message);
    if (st == QW_OK && window > 0 && a->generated_tokens > 1)
        qw_buf_printf(&line, ", %.1f tokens/s", (double)(a->generated_tokens - 1) / window);
    qw_buf_puts(&line, a->cut_short ? "; cut short]\n\n" : "]\n\n");
    qw_terminal_show(qw_buf_str(&line), true);
    qw_buf_free(&line);
}

/* A message that gets no reply at all is removed from the conversation. */
static qw_status ask(dialogue *d, qw_str message, qw_error *err) {
    size_t before = d->messages.size;
    qw_messages_add(&d->messages, "user", message, QW_STR(""));
    qw_buf_truncate(&d->text, 0);
    qw_buf_truncate(&d->reasoning, 0);
    qw_answer answer;
    qw_status st = qw_client_chat(d->client, qw_buf_str(&d->messages), d->settings, show_piece, d,
                                  &answer, err);
    if (st == QW_OK || d->text.size > 0)
        qw_messages_add(&d->messages, "assistant", qw_buf_str(&d->text), qw_buf_str(&d->reasoning));
    else
        qw_buf_truncate(&d->messages, before);
    qw_terminal_show(QW_STR("\n"), false);
    if (!qw_terminal_is_interactive(d->terminal)) return st;
    show_ending(st, &answer, err);
    return QW_OK;
}

static qw_input read_message(const dialogue *d, qw_buf *message) {
    qw_input input = qw_terminal_read(d->terminal, "> ", message);
    if (input != QW_INPUT_LINE || !qw_str_is(qw_buf_str(message), "\"\"\"")) return input;
    qw_buf line = {0};
    qw_buf_truncate(message, 0);
    while ((input = qw_terminal_read(d->terminal, ". ", &line)) == QW_INPUT_LINE &&
           !qw_str_is(qw_buf_str(&line), "\"\"\"")) {
        if (message->size > 0) qw_buf_putc(message, '\n');
        qw_buf_append(message, qw_buf_str(&line));
    }
    qw_buf_free(&line);
    return input == QW_INPUT_ENDED && message->size > 0 && is_wanted(NULL) ? QW_INPUT_LINE : input;
}

static qw_status converse(dialogue *d, qw_error *err) {
    qw_buf message = {0};
    qw_status st = QW_OK;
    for (qw_input input; st == QW_OK && (input = read_message(d, &message)) != QW_INPUT_ENDED;) {
        qw_str line = qw_buf_str(&message);
        if (input == QW_INPUT_INTERRUPTED || strspn(line.data, QW_SPACE) == line.size) continue;
        if (qw_str_is(line, "/exit") || qw_str_is(line, "/quit") || qw_str_is(line, "/bye")) break;
        if (qw_str_is(line, "/clear"))
            qw_buf_truncate(&d->messages, d->system_bytes);
        else if (qw_str_is(line, "/think"))
            d->settings = ",\"chat_template_kwargs\":{\"enable_thinking\":true}";
        else if (qw_str_is(line, "/nothink"))
            d->settings = ",\"chat_template_kwargs\":{\"enable_thinking\":false}";
        else if (qw_str_is(line, "/help"))
            puts(KEYS);
        else
            st = ask(d, line, err);
    }
    qw_buf_free(&message);
    return st;
}

static qw_status chat_with(qw_client *client, const qw_options *options, qw_error *err) {
    dialogue d = {client, qw_terminal_open(), .settings = ""};
    client->tick = is_wanted;
    if (options->system_text)
        qw_messages_add(&d.messages, "system", qw_str_of(options->system_text), QW_STR(""));
    d.system_bytes = d.messages.size;
    if (qw_terminal_is_interactive(d.terminal)) {
        qw_terminal_show(qw_str_of(client->model), true);
        qw_terminal_show(QW_STR("; /help lists the keys\n"), true);
    }
    qw_status st = converse(&d, err);
    qw_terminal_close(d.terminal);
    qw_buf_free(&d.messages);
    qw_buf_free(&d.text);
    qw_buf_free(&d.reasoning);
    return st;
}

/* Runs a private server. Its log is discarded after loading, as it would interrupt the chat. */
static qw_status chat_with_own_server(const qw_names *model, const qw_options *options,
                                      qw_error *err) {
    qw_options own = *options;
    qw_hex key = qw_digest_hex((qw_digest){{qw_entropy(), qw_entropy()}});
    own.port = 0;
    own.access.api_key = key.text;
    qw_block_stop_signals();
    qw_server server;
    qw_status st = qw_server_start(&server, model, &own, err);
    int log = dup(STDERR_FILENO);
    int nowhere = open("/dev/null", O_WRONLY);
    dup2(nowhere, STDERR_FILENO);
    close(nowhere);
    qw_client client = {0};
    if (st == QW_OK) st = qw_client_open(&client, server.listener.url, key.text, err);
    if (st == QW_OK) st = chat_with(&client, options, err);
    qw_client_close(&client);
    qw_server_stop(&server);
    dup2(log, STDERR_FILENO);
    close(log);
    return st;
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    if (arguments->count > 0) return chat_with_own_server(arguments, options, err);
    qw_client client;
    qw_status st = qw_client_open(&client, qw_options_url(options), options->access.api_key, err);
    bool needs_own_server = st == QW_UNAVAILABLE && options->urls.count == 0;
    if (st == QW_OK) st = chat_with(&client, options, err);
    qw_client_close(&client);
    if (!needs_own_server) return st;
    qw_log("no server answers at " QW_DEFAULT_URL "; loading the default model");
    return chat_with_own_server(arguments, options, err);
}

static const qw_flag FLAGS[] = {
    {QW_FLAG("system", TEXT, system_text), "TEXT", "the system message"},
    {0},
};

const qw_command QW_CHAT = {
    .name = "chat",
    .arguments = "[MODEL]",
    .max_arguments = 1,
    .summary = "talk to a model in the terminal",
    .about =
        "Loads MODEL for this chat alone. Without one it talks to the running server, and if\n"
        "there is none, loads the default model. From a pipe, each line is a message.\n\n" KEYS,
    .examples = "qwarm chat\n"
                "qwarm chat Qwen/Qwen3.5-4B --system 'Answer in one line.'\n"
                "echo 'What is a mutex?' | qwarm chat --url studio.local:8000",
    .groups = (const qw_flag_group[]){{"Chat", FLAGS},
                                      {"A running server", QW_CLIENT_FLAGS},
                                      {"Machine", QW_MACHINE_FLAGS},
                                      {"Model", QW_MODEL_FLAGS},
                                      {"Cache folder", QW_FOLDER_FLAGS},
                                      {"Sampling (default: the model's for the thinking mode)",
                                       QW_SAMPLING_FLAGS},
                                      {0}},
    .run = run,
};

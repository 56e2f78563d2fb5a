/* qwarm chat */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/nearest.h"
#include "base/utf8.h"
#include "cli/attachments.h"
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
    "  /image PATH    adds a picture to the next message\n"                                        \
    "  /think         turns reasoning on, and /nothink off"
#define THINKING(value) ",\"chat_template_kwargs\":{\"enable_thinking\":" value "}"

typedef struct {
    qw_client *client;
    qw_terminal *terminal;
    qw_buf messages;
    size_t system_bytes; /* The part of `messages` that /clear keeps. */
    qw_buf images;       /* For the next message. */
    const char *settings;
    qw_buf text, reasoning; /* Of the reply so far. */
    bool has_ended;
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
static qw_status ask(dialogue *d, qw_str message, qw_answer *answer, qw_error *err) {
    size_t before = d->messages.size;
    if (d->images.size > 0)
        qw_messages_add_with_parts(&d->messages, qw_buf_str(&d->images), message);
    else
        qw_messages_add(&d->messages, "user", message, QW_STR(""));
    qw_buf_free(&d->images);
    qw_buf_truncate(&d->text, 0);
    qw_buf_truncate(&d->reasoning, 0);
    qw_status st = qw_client_chat(d->client, qw_buf_str(&d->messages), d->settings, show_piece, d,
                                  answer, err);
    if (st == QW_OK || d->text.size > 0)
        qw_messages_add(&d->messages, "assistant", qw_buf_str(&d->text), qw_buf_str(&d->reasoning));
    else
        qw_buf_truncate(&d->messages, before);
    qw_terminal_show(QW_STR("\n"), false);
    return st;
}

static qw_input read_message(const dialogue *d, qw_buf *message, bool *is_quoted) {
    qw_input input = qw_terminal_read(d->terminal, "> ", message);
    *is_quoted = input == QW_INPUT_LINE && qw_str_is(qw_buf_str(message), "\"\"\"");
    if (!*is_quoted) return input;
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

/* --- Commands --- */

enum { CLEAR, IMAGE, THINK, NOTHINK, HELP, EXIT, QUIT, BYE };
static const char *const COMMANDS[] = {"/clear", "/image", "/think", "/nothink",
                                       "/help",  "/exit",  "/quit",  "/bye"};

/* The command that one line starts with, or nothing. A path such as /etc/hosts is none. */
static qw_str command_in(qw_str line) {
    qw_str word = {line.data, strcspn(line.data, QW_SPACE)};
    bool is_command = word.size > 1 && word.data[0] == '/' && !qw_str_has(line, "\n");
    for (size_t i = 1; i < word.size; i++)
        is_command &= isalnum((unsigned char)word.data[i]) || strchr("?_-", word.data[i]);
    return is_command ? word : QW_STR("");
}

/* A terminal quotes the path of a file that is dropped on it, or escapes its spaces. */
static qw_status attach(dialogue *d, qw_str typed, qw_error *err) {
    if (typed.size == 0) return QW_FAIL(err, QW_INVALID, "/image needs the path of a picture");
    bool is_quoted = typed.size > 2 && strchr("'\"", typed.data[0]) &&
                     typed.data[typed.size - 1] == typed.data[0];
    if (is_quoted) typed = qw_str_slice(typed, 1, typed.size - 1);
    qw_buf path = {0};
    bool is_in_home = qw_str_starts(typed, "~/") && qw_env("HOME");
    if (is_in_home) qw_buf_puts(&path, qw_env("HOME"));
    for (size_t i = is_in_home; i < typed.size; i++) {
        if (!is_quoted && typed.data[i] == '\\' && i + 1 < typed.size) i++;
        qw_buf_putc(&path, typed.data[i]);
    }
    qw_status st = qw_attach_image_file(&d->images, qw_buf_str(&path).data, err);
    qw_buf_free(&path);
    return st;
}

static qw_status refuse_command(qw_str word, qw_error *err) {
    qw_nearest nearest = {.typed = word};
    for (size_t i = 0; i < QW_COUNT(COMMANDS); i++)
        qw_nearest_offer(&nearest, qw_str_of(COMMANDS[i]));
    if (nearest.best.data)
        return QW_FAIL(err, QW_INVALID, "there is no command %.*s; did you mean %s?",
                       (int)word.size, word.data, nearest.best.data);
    return QW_FAIL(err, QW_INVALID,
                   "there is no command %.*s; see /help, or put a space first to send the line",
                   (int)word.size, word.data);
}

static qw_status run_command(dialogue *d, qw_str line, qw_error *err) {
    qw_str word = command_in(line);
    qw_str rest = qw_utf8_trim(qw_str_from(line, word.size));
    size_t command = 0;
    while (command < QW_COUNT(COMMANDS) && !qw_str_is(word, COMMANDS[command])) command++;
    if (command == QW_COUNT(COMMANDS)) return refuse_command(word, err);
    if (command != IMAGE && rest.size > 0)
        return QW_FAIL(err, QW_INVALID, "%s goes on a line of its own", COMMANDS[command]);
    switch (command) {
    case CLEAR:
        qw_buf_truncate(&d->messages, d->system_bytes);
        qw_buf_free(&d->images);
        break;
    case IMAGE: return attach(d, rest, err);
    case THINK: d->settings = THINKING("true"); break;
    case NOTHINK: d->settings = THINKING("false"); break;
    case HELP: puts(KEYS); break;
    default: d->has_ended = true;
    }
    return QW_OK;
}

/* --- Conversations --- */

/* A person sees a failure and goes on. From a pipe, it ends the chat. */
static qw_status converse(dialogue *d, qw_error *err) {
    bool interactive = qw_terminal_is_interactive(d->terminal);
    if (interactive) {
        qw_terminal_show(qw_str_of(d->client->model), true);
        qw_terminal_show(QW_STR("; /help lists the keys\n"), true);
    }
    qw_buf message = {0};
    qw_status st = QW_OK;
    while ((st == QW_OK || interactive) && !d->has_ended) {
        bool is_quoted = false;
        qw_input input = read_message(d, &message, &is_quoted);
        qw_str line = qw_buf_str(&message);
        d->has_ended = input == QW_INPUT_ENDED;
        if (input != QW_INPUT_LINE || strspn(line.data, QW_SPACE) == line.size) continue;
        bool is_command = !is_quoted && command_in(line).size > 0;
        qw_answer answer = {0};
        st = is_command ? run_command(d, line, err) : ask(d, line, &answer, err);
        if (interactive && (!is_command || st != QW_OK)) show_ending(st, &answer, err);
    }
    qw_buf_free(&message);
    return interactive ? QW_OK : st;
}

/* Piped text follows the prompt, after an empty line. A piped picture is attached. */
static qw_status add_piped_input(dialogue *d, qw_buf *message, qw_error *err) {
    qw_buf input = {0};
    char piece[4096];
    ssize_t size = 0;
    while (input.size <= QW_MAX_INPUT_BYTES && (size = read(STDIN_FILENO, piece, sizeof piece)) > 0)
        qw_buf_append(&input, (qw_str){piece, (size_t)size});
    qw_str bytes = qw_utf8_skip_bom(qw_buf_str(&input));
    qw_status st = QW_OK;
    if (!is_wanted(NULL))
        st = QW_CANCELLED;
    else if (size < 0 && errno != EBADF)
        st = QW_FAIL(err, QW_IO, "cannot read the input: %s", strerror(errno));
    else if (input.size > QW_MAX_INPUT_BYTES)
        st = QW_FAIL(err, QW_INVALID, "the input is larger than %zu MiB",
                     QW_MAX_INPUT_BYTES / QW_MIB);
    else if (qw_is_image(bytes))
        qw_attach_image(&d->images, bytes);
    else if (memchr(bytes.data, '\0', bytes.size))
        st = QW_FAIL(err, QW_INVALID, "the input is neither text in UTF-8 nor a picture");
    else if (bytes.size > 0)
        qw_buf_printf(message, "\n\n%s", bytes.data);
    qw_buf_free(&input);
    return st;
}

static qw_status answer_once(dialogue *d, const char *prompt, qw_error *err) {
    qw_buf message = {0};
    qw_buf_puts(&message, prompt);
    qw_answer answer;
    qw_status st = isatty(STDIN_FILENO) ? QW_OK : add_piped_input(d, &message, err);
    if (st == QW_OK) st = ask(d, qw_buf_str(&message), &answer, err);
    qw_buf_free(&message);
    return st;
}

static qw_status chat_with(qw_client *client, const qw_options *options, qw_error *err) {
    QW_TRY(qw_client_choose_model(client, options->model, err));
    dialogue d = {client, qw_terminal_open(),
                  .settings = options->runtime.thinking_disabled ? THINKING("false") : ""};
    client->tick = is_wanted;
    if (options->system_text)
        qw_messages_add(&d.messages, "system", qw_str_of(options->system_text), QW_STR(""));
    d.system_bytes = d.messages.size;
    qw_status st = QW_OK;
    for (size_t i = 0; i < options->images.count && st == QW_OK; i++)
        st = qw_attach_image_file(&d.images, options->images.items[i], err);
    if (st == QW_OK)
        st = options->prompt ? answer_once(&d, options->prompt, err) : converse(&d, err);
    qw_terminal_close(d.terminal);
    qw_buf_free(&d.messages);
    qw_buf_free(&d.images);
    qw_buf_free(&d.text);
    qw_buf_free(&d.reasoning);
    return st;
}

/* Runs a private server. Its log is discarded after loading, as it would interrupt the chat. */
static qw_status chat_with_own_server(const qw_names *models, const qw_options *options,
                                      qw_error *err) {
    qw_options own = *options;
    qw_hex key = qw_digest_hex((qw_digest){{qw_entropy(), qw_entropy()}});
    own.port = 0;
    own.runtime.thinking_disabled = false; /* The requests say so, and /think can change it. */
    own.access.api_key = key.text;
    qw_block_stop_signals();
    qw_server server;
    qw_status st = qw_server_start(&server, models, &own, err);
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
    {QW_FLAG("prompt", TEXT, prompt), "TEXT",
     "answer this once, with piped input appended, and exit", .short_form = "-p"},
    {QW_FLAG("image", LIST, images), "FILE", "add a picture to the first message; repeatable"},
    {QW_FLAG("model", TEXT, model), "NAME",
     "one of the running server's models (default: its first)"},
    {QW_FLAG("no-thinking", SWITCH, runtime.thinking_disabled), NULL, "start with reasoning off"},
    {0},
};

const qw_command QW_CHAT = {
    .name = "chat",
    .arguments = "[MODEL]",
    .max_arguments = 1,
    .summary = "talk to a model in the terminal",
    .about = "Loads MODEL for this chat alone. Without one it talks to the running server, and if\n"
             "there is none, loads the default model. A pasted block is one message. From a\n"
             "pipe, each line is one, unless there is -p.\n\n" KEYS,
    .examples = "qwarm chat\n"
                "qwarm chat Qwen/Qwen3.5-4B --system 'Answer in one line.'\n"
                "git diff | qwarm chat -p 'Review this change.' --url studio.local:8000",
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

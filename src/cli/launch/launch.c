/* qwarm launch */
#include <ctype.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/launch/editors.h"
#include "runtime/model_name.h"

#define NAMES QW_AGENT_NAMES "|" QW_EDITOR_NAMES

/* An agent's own instructions and tools take up to about 20,000 tokens. */
enum { LEAST_USEFUL_CONTEXT = 32768, MAX_NAME_BYTES = 64 };

/* The last part of the model's name, in characters that need no quoting in any settings format. */
static char *plain_name(const char *model) {
    qw_str path = qw_str_of(model);
    while (qw_str_ends(path, "/")) path.size--;
    size_t slash = qw_str_find_last(path, QW_STR("/"));
    qw_str last = slash == QW_NOWHERE ? path : qw_str_from(path, slash + 1);
    while (last.size > 0 && !isalnum((unsigned char)last.data[0])) last = qw_str_from(last, 1);
    if (last.size == 0) last = QW_STR("local");
    char *name = qw_format("%.*s", (int)qw_min(last.size, MAX_NAME_BYTES), last.data);
    for (char *c = name; *c; c++)
        if (!isalnum((unsigned char)*c) && *c != '.' && *c != '_') *c = '-';
    return name;
}

static void print_quoted(const char *word) {
    bool plain = *word != '\0';
    for (const char *c = word; *c; c++) plain &= isalnum((unsigned char)*c) || strchr("_-=./:", *c);
    if (!plain) putchar('\'');
    for (const char *c = word; *c; c++) *c == '\'' ? fputs("'\\''", stdout) : putchar(*c);
    if (!plain) putchar('\'');
}

static char *folder_of(const char *path) {
    return qw_format("%.*s", (int)qw_str_find_last(qw_str_of(path), QW_STR("/")), path);
}

/* A script for any POSIX shell that does what `start` does. */
static void print_script(const qw_launch *launch) {
    if (launch->file_path) {
        char *folder = folder_of(launch->file_path);
        printf("mkdir -p ");
        print_quoted(folder);
        printf("\ncat > ");
        print_quoted(launch->file_path);
        printf(" << 'END'\n%s\nEND\n", launch->file_text);
        free(folder);
    }
    for (size_t i = 0; i < launch->variables.count; i++) {
        const char *variable = launch->variables.items[i];
        int size = (int)strcspn(variable, "=");
        printf(variable[size] ? "export %.*s=" : "unset %.*s", size, variable);
        if (variable[size]) print_quoted(variable + size + 1);
        putchar('\n');
    }
    for (size_t i = 0; i < launch->words.count; i++) {
        print_quoted(launch->words.items[i]);
        putchar(i + 1 < launch->words.count ? ' ' : '\n');
    }
}

static qw_status write_settings(const qw_launch *launch, qw_error *err) {
    char *folder = folder_of(launch->file_path);
    int failure = qw_make_dirs(folder, 0700);
    if (failure) qw_error_set(err, "cannot make %s: %s", folder, strerror(failure));
    free(folder);
    return failure ? QW_IO : qw_file_write(launch->file_path, qw_str_of(launch->file_text), err);
}

/* Only returns if it fails. */
static qw_status start(qw_launch *launch, qw_error *err) {
    if (launch->file_path) QW_TRY(write_settings(launch, err));
    for (size_t i = 0; i < launch->variables.count; i++) {
        char *name = launch->variables.items[i];
        char *value = strchr(name, '=');
        if (value) *value++ = '\0';
        value ? setenv(name, value, 1) : unsetenv(name);
    }
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    QW_PUSH(&launch->words, NULL);
    const char *program = launch->words.items[0];
    execvp(program, launch->words.items);
    if (errno == ENOENT)
        return QW_FAIL(err, QW_NOT_FOUND,
                       "'%s' is not on the PATH; install it with: npm install -g %s", program,
                       launch->package);
    return QW_FAIL(err, QW_IO, "cannot start %s: %s", program, strerror(errno));
}

static qw_target_model target_model(const qw_client *client, size_t index) {
    qw_target_model model = {
        plain_name(client->models.items[index]),
        index ? qw_format(QW_MODEL_ALIAS "-%zu", index + 1) : qw_strdup(QW_MODEL_ALIAS),
        qw_client_context_of(client, index),
        qw_json_is_true(qw_json_get(qw_client_describe_model(client, index), "vision"))};
    size_t reached = qw_find_model_name(&client->models, qw_str_of(model.name));
    if ((reached == QW_NOWHERE ? 0 : reached) == index) return model;
    free(model.name);
    model.name = qw_strdup(model.alias);
    return model;
}

/* A title is not worth taking the agent's own model out of memory. */
static size_t default_small_model(const qw_client *client) {
    size_t smallest = client->model_index;
    bool main_swaps =
        qw_json_is_true(qw_json_get(qw_client_describe_model(client, smallest), "swaps"));
    for (size_t i = 0; i < client->models.count; i++) {
        const qw_json *model = qw_client_describe_model(client, i);
        if (!(main_swaps && qw_json_is_true(qw_json_get(model, "swaps"))) &&
            qw_answer_count(model, "weight_bytes") <
                qw_answer_count(qw_client_describe_model(client, smallest), "weight_bytes"))
            smallest = i;
    }
    return smallest;
}

static qw_status launch_agent(size_t agent, const qw_target *target, const qw_options *options,
                              const qw_names *arguments, qw_error *err) {
    qw_launch launch = qw_launch_of(agent, target);
    for (size_t i = 1; i < arguments->count; i++)
        QW_PUSH(&launch.words, qw_strdup(arguments->items[i]));
    qw_status st = QW_OK;
    if (options->only_print)
        print_script(&launch);
    else
        st = start(&launch, err);
    qw_launch_free(&launch);
    return st;
}

static qw_status launch_at(qw_client *client, size_t agent, const qw_options *options,
                           const qw_names *arguments, qw_error *err) {
    QW_TRY(qw_client_choose_model(client, options->model, err));
    size_t small = default_small_model(client);
    if (options->small_model)
        QW_TRY(qw_client_find_model(client, options->small_model, &small, err));
    if (client->context == 0)
        return QW_FAIL(err, QW_UNSUPPORTED, "%s does not say how long its context is", client->url);
    if (client->context < LEAST_USEFUL_CONTEXT)
        qw_warn("the server's context of %zu tokens leaves an agent little room; its own prompt "
                "can take 20,000",
                client->context);
    qw_target target = {client->url, client->api_key ? client->api_key : "none",
                        target_model(client, client->model_index), target_model(client, small)};
    qw_status st = QW_OK;
    if (agent < QW_AGENT_COUNT)
        st = launch_agent(agent, &target, options, arguments, err);
    else
        qw_print_editor_settings(agent - QW_AGENT_COUNT, &target);
    free(target.model.name);
    free(target.model.alias);
    free(target.small.name);
    free(target.small.alias);
    return st;
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    size_t agent = 0;
    if (arguments->count == 0) return QW_FAIL(err, QW_INVALID, "launch needs one of " NAMES);
    QW_TRY(qw_choose(NAMES, arguments->items[0], &agent, err));
    qw_client client;
    qw_status st = qw_client_open(&client, qw_options_url(options), options->access.api_key, err);
    if (st == QW_OK) st = launch_at(&client, agent, options, arguments, err);
    qw_client_close(&client);
    return st;
}

static const qw_flag FLAGS[] = {
    {QW_FLAG("model", TEXT, model), "NAME", "the model to work with (default: the server's first)"},
    {QW_FLAG("small-model", TEXT, small_model), "NAME",
     "the model for background requests and autocomplete (default: the smallest that needs no "
     "swap)"},
    {QW_FLAG("print", SWITCH, only_print), NULL,
     "print the settings as a shell script instead of starting the agent"},
    {0},
};

const qw_command QW_LAUNCH = {
    .name = "launch",
    .arguments = NAMES " [-- ARGUMENTS]",
    .max_arguments = SIZE_MAX,
    .summary = "start a coding agent against the server",
    .about =
        "Starts the agent with the running server's address, model and context size, and with\n"
        "time-outs that outlast a cold prompt. None of your settings files is changed.\n"
        "What follows -- goes to the agent. Cline and Continue run in an editor, so for them it\n"
        "prints the settings to enter.",
    .examples = "qwarm launch claude\n"
                "qwarm launch codex --url studio.local:8000 -- resume --last\n"
                "qwarm launch opencode --print\n"
                "qwarm launch continue > config.yaml",
    .groups = (const qw_flag_group[]){{"Server", QW_CLIENT_FLAGS}, {"Agent", FLAGS}, {0}},
    .run = run,
};

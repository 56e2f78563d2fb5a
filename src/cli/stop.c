/* qwarm stop */
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#ifdef __APPLE__
#include <libproc.h>
#endif

#include "cli/client.h"
#include "cli/commands.h"

enum { POLL_US = 20000 };

/* False for a process that has exited, or that belongs to another user. */
static bool runs_qwarm(pid_t pid) {
    char path[4096] = "";
#ifdef __APPLE__
    bool is_known = proc_pidpath(pid, path, sizeof path) > 0;
#else
    char link[32];
    snprintf(link, sizeof link, "/proc/%d/exe", (int)pid);
    bool is_known = readlink(link, path, sizeof path - 1) > 0;
#endif
    const char *name = strrchr(path, '/');
    return is_known && name && qw_str_starts(qw_str_of(name), "/qwarm");
}

/* The server has no route for this, so that nobody on the network can stop it. Its process id only
 * means something on its own machine, and outside a container. */
static qw_status stop_server(qw_client *client, qw_error *err) {
    qw_json *status = NULL;
    QW_TRY(qw_client_call(client, "/v1/status", NULL, &status, err));
    size_t number = qw_answer_count(status, "pid");
    qw_json_free(status);
    pid_t pid = number <= INT_MAX ? (pid_t)number : 0;
    if (!client->is_local || pid <= 0 || pid == getpid() || !runs_qwarm(pid))
        return QW_FAIL(err, QW_REFUSED,
                       "the server at %s is no process of yours on this machine; stop it where it "
                       "runs, or a service with 'sudo systemctl stop qwarm'",
                       client->url);
    if (kill(pid, SIGTERM) < 0)
        return QW_FAIL(err, QW_REFUSED, "cannot stop process %d: %s", (int)pid, strerror(errno));
    while (runs_qwarm(pid)) usleep(POLL_US);
    printf("Stopped the server at %s.\n", client->url);
    return QW_OK;
}

/* Ollama's way to ask for that is a request without a prompt. */
static qw_status unload_model(qw_client *client, const char *name, qw_error *err) {
    QW_TRY(qw_client_list_models(client, err));
    QW_TRY(qw_client_choose_model(client, name, err));
    qw_buf body = {0};
    qw_json_begin_object(&body, NULL);
    qw_json_put_string(&body, "model", client->model);
    qw_json_put_size(&body, "keep_alive", 0);
    qw_json_put_bool(&body, "stream", false);
    qw_json_end_object(&body);
    qw_json *answer = NULL;
    qw_status st = qw_client_call(client, "/api/generate", &body, &answer, err);
    if (st == QW_OK) puts("The model is unloaded once its requests have ended.");
    qw_json_free(answer);
    qw_buf_free(&body);
    return st;
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    qw_client client = qw_client_at(qw_options_url(options), options->access.api_key);
    qw_status st = arguments->count ? unload_model(&client, arguments->items[0], err)
                                    : stop_server(&client, err);
    qw_client_close(&client);
    return st;
}

const qw_command QW_STOP = {
    .name = "stop",
    .arguments = "[MODEL]",
    .max_arguments = 1,
    .summary = "stop the running server, or unload one model",
    .about = "Stops a server of yours on this machine, and waits until it has saved its\n"
             "conversations. With MODEL, the server goes on, and frees that model's memory until\n"
             "its next request.",
    .examples = "qwarm stop\nqwarm stop --url localhost:8080\nqwarm stop Qwen3.5-9B",
    .groups = (const qw_flag_group[]){{"Server", QW_CLIENT_FLAGS}, {0}},
    .run = run,
};

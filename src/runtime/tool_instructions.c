#include "runtime/tool_instructions.h"

#include <libgen.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "hub/hub.h"

#define TEMPLATE_FILE "chat_template.jinja"
#define PUBLISHERS_REPO "Qwen/Qwen3.5-4B"
#define MAX_TEMPLATE_BYTES QW_MIB

/* Any file may be offered, as the text is recognised by its hash. */
static bool take_from(qw_template *template, const char *path) {
    qw_buf text = {0};
    qw_error ignored;
    bool taken = qw_file_read(path, MAX_TEMPLATE_BYTES, &text, &ignored) == QW_OK &&
                 qw_template_take_tool_instructions(template, qw_buf_str(&text));
    if (taken) qw_log("using the tool instructions in %s", path);
    qw_buf_free(&text);
    return taken;
}

static bool take_from_beside(qw_model_files *files) {
    char *model = qw_strdup(files->path ? files->path : files->name);
    char *path = qw_format("%s/" TEMPLATE_FILE, qw_is_dir(model) ? model : dirname(model));
    bool taken = take_from(&files->template, path);
    free(path);
    free(model);
    return taken;
}

static bool take_from_cache(qw_template *template) {
    qw_strings paths = qw_hub_cache_find_everywhere(TEMPLATE_FILE);
    bool taken = false;
    for (size_t i = 0; i < paths.count && !taken; i++) taken = take_from(template, paths.items[i]);
    qw_strings_free(&paths);
    return taken;
}

static qw_status take_from_hub(qw_template *template, qw_progress progress, qw_error *err) {
    char *path = NULL;
    qw_status st = qw_hub_fetch_optional_file(PUBLISHERS_REPO, TEMPLATE_FILE, progress, &path, err);
    if (st == QW_OK && !take_from(template, path))
        st = QW_FAIL(err, QW_UNSUPPORTED, "that file has other instructions");
    free(path);
    return st;
}

void qw_find_tool_instructions(qw_model_files *files, qw_progress progress) {
    if (!files->template.lacks_tool_instructions || take_from_beside(files) ||
        take_from_cache(&files->template))
        return;
    qw_error err;
    qw_status st = take_from_hub(&files->template, progress, &err);
    if (st == QW_OK || st == QW_CANCELLED) return;
    qw_warn(
        "the model's files lack the tool instructions that it was trained on, so tool calls may "
        "be less reliable. Put " TEMPLATE_FILE " from " PUBLISHERS_REPO " in the model's "
        "folder; downloading it failed: %s",
        err.message);
}

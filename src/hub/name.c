#include "hub/name.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

enum { MAX_PART_BYTES = 200 };

static bool is_plain(qw_str part) {
    for (size_t i = 0; i < part.size; i++) {
        char c = part.data[i];
        if (!isalnum((unsigned char)c) && c != '.' && c != '_' && c != '-') return false;
    }
    return part.size > 0 && part.size <= MAX_PART_BYTES && part.data[0] != '.';
}

/* Returns the text before the first separator, and leaves what follows it in *text. */
static qw_str take_until(qw_str *text, const char *separator) {
    size_t end = qw_min(qw_str_find(*text, qw_str_of(separator)), text->size);
    qw_str part = qw_str_slice(*text, 0, end);
    *text = qw_str_from(*text, qw_min(end + strlen(separator), text->size));
    return part;
}

/* Removes the prefix, in any case, if the text has it. */
static bool skip(qw_str *text, qw_str prefix) {
    if (text->size < prefix.size || strncasecmp(text->data, prefix.data, prefix.size) != 0)
        return false;
    *text = qw_str_from(*text, prefix.size);
    return true;
}

static char *copy(qw_str text) {
    return qw_format("%.*s", (int)text.size, text.data);
}

bool qw_hub_is_plain_path(qw_str path) {
    if (path.size == 0 || qw_str_ends(path, "/")) return false;
    while (path.size > 0)
        if (!is_plain(take_until(&path, "/"))) return false;
    return true;
}

bool qw_hub_is_id(qw_str text, size_t digits) {
    return text.size == digits && strspn(text.data, "0123456789abcdef") >= digits;
}

/* Reads OWNER/NAME[:QUANT], and leaves what follows the next slash in *text. */
static bool take_repo(qw_str *text, qw_hub_name *out) {
    qw_str owner = take_until(text, "/");
    qw_str quant = take_until(text, "/");
    bool has_quant = qw_str_has(quant, ":");
    qw_str model = take_until(&quant, ":");
    if (qw_str_ends(model, ".git")) model.size -= strlen(".git");
    if (!is_plain(owner) || !is_plain(model) || (has_quant && !is_plain(quant))) return false;
    out->repo = qw_format("%.*s/%.*s", (int)owner.size, owner.data, (int)model.size, model.data);
    out->quant = has_quant ? copy(quant) : NULL;
    return true;
}

static qw_str without_scheme(qw_str url) {
    if (!skip(&url, QW_STR("https://"))) skip(&url, QW_STR("http://"));
    return url;
}

/* Removes the address of the hub, or of the mirror that HF_ENDPOINT names. */
static bool skip_host(qw_str *url) {
    static const char *const HOSTS[] = {"huggingface.co", "www.huggingface.co", "hf.co",
                                        "www.hf.co"};
    if (skip(url, QW_STR("hf://"))) return true;
    qw_str mirror = without_scheme(qw_str_of(qw_env("HF_ENDPOINT") ? qw_env("HF_ENDPOINT") : ""));
    while (qw_str_ends(mirror, "/")) mirror.size--;
    for (size_t i = 0; i <= QW_COUNT(HOSTS); i++) {
        qw_str host = i < QW_COUNT(HOSTS) ? qw_str_of(HOSTS[i]) : mirror;
        qw_str rest = without_scheme(*url);
        if (host.size == 0 || !skip(&rest, host) || !skip(&rest, QW_STR("/"))) continue;
        *url = rest;
        return true;
    }
    return false;
}

/* Undoes percent-encoding. NULL unless the result is a plain path. */
static char *decode_path(qw_str text) {
    int size = 0;
    char *decoded = text.size ? curl_easy_unescape(NULL, text.data, (int)text.size, &size) : NULL;
    bool valid = decoded && qw_hub_is_plain_path((qw_str){decoded, (size_t)size});
    char *path = valid ? qw_strdup(decoded) : NULL;
    curl_free(decoded);
    return path;
}

/* A pull request's revision, refs/pr/N, may be written with its slashes. */
static qw_str take_revision(qw_str *text) {
    qw_str revision = *text;
    size_t prefix = skip(text, QW_STR("refs/pr/")) ? strlen("refs/pr/") : 0;
    revision.size = prefix + take_until(text, "/").size;
    return revision;
}

static bool is_gguf(qw_str path) {
    size_t size = strlen(".gguf");
    return path.size > size && strncasecmp(path.data + path.size - size, ".gguf", size) == 0;
}

/* Reads what follows the repository in a URL. Any page or file but a GGUF file or a folder stands
 * for the repository as a whole. */
static bool read_page(qw_str rest, qw_str query, qw_hub_name *out) {
    qw_str page = take_until(&rest, "/");
    bool is_folder = qw_str_is(page, "tree");
    bool is_file = qw_str_is(page, "blob") || qw_str_is(page, "resolve") || qw_str_is(page, "raw");
    qw_str path = is_gguf(rest) || is_gguf(page) ? page : QW_STR("");
    if (path.size > 0 && rest.size > 0)
        path.size += 1 + rest.size; /* As in hf://OWNER/NAME/PATH. */
    if ((is_folder || is_file || qw_str_is(page, "commit")) && rest.size > 0) {
        free(out->revision);
        out->revision = decode_path(take_revision(&rest));
        path = is_folder || is_gguf(rest) ? rest : QW_STR("");
    }
    take_until(&query, "show_file_info=");
    qw_str shown = take_until(&query, "&");
    if (is_gguf(shown)) path = shown;
    out->path = decode_path(path);
    return out->revision && (out->path || path.size == 0);
}

static qw_status parse_url(qw_str after_host, qw_hub_name *out, qw_error *err) {
    static const char *const NOT_MODELS[] = {"datasets/", "spaces/", "collections/",
                                             "papers/",   "docs/",   "blog/"};
    qw_str query = take_until(&after_host, "#");
    qw_str rest = take_until(&query, "?");
    while (qw_str_ends(rest, "/")) rest.size--;
    skip(&rest, QW_STR("models/"));
    bool is_model = true;
    for (size_t i = 0; i < QW_COUNT(NOT_MODELS); i++)
        is_model &= !qw_str_starts(rest, NOT_MODELS[i]);
    if (is_model && take_repo(&rest, out) && read_page(rest, query, out)) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "this URL does not lead to a model; expected "
                   "https://huggingface.co/OWNER/NAME, or the URL of one of its files");
}

qw_status qw_hub_name_parse(const char *text, qw_hub_name *out, qw_error *err) {
    *out = (qw_hub_name){.revision = qw_strdup("main")};
    qw_str rest = qw_utf8_trim(qw_str_of(text));
    if (skip_host(&rest)) return parse_url(rest, out, err);
    if (qw_str_has(rest, "://"))
        return QW_FAIL(err, QW_INVALID,
                       "this URL is not on the Hugging Face hub; set HF_ENDPOINT for a mirror, or "
                       "download the model and give its path");
    if (!qw_str_ends(rest, "/") && take_repo(&rest, out) && rest.size == 0) return QW_OK;
    return QW_FAIL(err, QW_NOT_FOUND, "'%s' is not a hub name, such as Qwen/Qwen3.5-0.8B", text);
}

void qw_hub_name_free(qw_hub_name *name) {
    free(name->repo);
    free(name->revision);
    free(name->quant);
    free(name->path);
}

char *qw_hub_name_text(const qw_hub_name *name) {
    const char *choice = name->path ? name->path : name->quant;
    return choice ? qw_format("%s:%s", name->repo, choice) : qw_strdup(name->repo);
}

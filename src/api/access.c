#include "api/access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <strings.h>

#include "base/buffer.h"
#include "base/hash.h"

typedef struct {
    char text[256];
} host_name;

/* In lower case, and without port, brackets or final dot. */
static host_name name_of(const char *host) {
    host_name name = {{0}};
    bool bracketed = host[0] == '[';
    size_t size = strcspn(host + bracketed, bracketed ? "]" : ":");
    if (size >= sizeof name.text) return name;
    for (size_t i = 0; i < size; i++)
        name.text[i] = (char)tolower((unsigned char)host[bracketed + i]);
    if (size > 0 && name.text[size - 1] == '.') name.text[size - 1] = '\0';
    return name;
}

static bool is_loopback_name(const char *name) {
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, name, &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
    if (inet_pton(AF_INET6, name, &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
    return strcmp(name, "localhost") == 0 || qw_str_ends(qw_str_of(name), ".localhost");
}

static bool host_is_allowed(const qw_access *access, const char *host) {
    host_name name = name_of(host);
    bool allowed = is_loopback_name(name.text);
    for (size_t i = 0; i < access->hosts.count; i++)
        allowed |= strcmp(access->hosts.items[i], "*") == 0 ||
                   (name.text[0] && strcmp(name_of(access->hosts.items[i]).text, name.text) == 0);
    return allowed;
}

static bool origin_is_allowed(const qw_access *access, const qw_credentials *request) {
    const char *authority = strstr(request->origin, "://");
    bool allowed = authority && request->host && strcasecmp(authority + 3, request->host) == 0;
    size_t size = strlen(request->origin);
    for (size_t i = 0; i < access->origins.count; i++) {
        const char *listed = access->origins.items[i];
        allowed |= strcmp(listed, "*") == 0 || (strncasecmp(listed, request->origin, size) == 0 &&
                                                (!listed[size] || strcmp(listed + size, "/") == 0));
    }
    return allowed;
}

qw_status qw_access_check_origin(const qw_access *access, bool on_loopback,
                                 const qw_credentials *request, qw_error *err) {
    /* DNS rebinding: a page can point its own host name at 127.0.0.1, and so pass as same-origin.
     */
    if (on_loopback && request->host && *request->host && !host_is_allowed(access, request->host))
        return QW_FAIL(err, QW_REFUSED, "the Host '%.100s' is not allowed; see --allow-host",
                       request->host);
    if (request->origin) {
        if (origin_is_allowed(access, request)) return QW_OK;
        return QW_FAIL(err, QW_REFUSED, "the Origin '%.100s' is not allowed; see --allow-origin",
                       request->origin);
    }
    const char *site = request->fetch_site ? request->fetch_site : "";
    bool foreign = strcasecmp(site, "cross-site") == 0 || strcasecmp(site, "same-site") == 0;
    bool navigates = request->is_front_page && request->fetch_mode &&
                     strcasecmp(request->fetch_mode, "navigate") == 0;
    if (foreign && !navigates)
        return QW_FAIL(err, QW_REFUSED, "requests from other sites' pages are not allowed");
    return QW_OK;
}

/* Hashes are compared, so the time taken says nothing about the key. */
static bool is_key(const char *key, const char *offered) {
    return offered &&
           qw_digest_equal(qw_sha256(key, strlen(key)), qw_sha256(offered, strlen(offered)));
}

bool qw_access_has_key(const qw_access *access, const qw_credentials *request) {
    if (!access->api_key) return true;
    const char *bearer = request->authorization;
    bearer = bearer && strncasecmp(bearer, "Bearer ", 7) == 0 ? bearer + 7 + strspn(bearer + 7, " ")
                                                              : NULL;
    return is_key(access->api_key, bearer) || is_key(access->api_key, request->api_key);
}

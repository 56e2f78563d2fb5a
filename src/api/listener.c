#include "api/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { BACKLOG = 512 };

static int bind_to(const struct addrinfo *address, int *fd) {
    *fd = socket(address->ai_family, address->ai_socktype, address->ai_protocol);
    if (*fd < 0) return errno;
    int on = 1; /* So that a restart need not wait for old connections to time out. */
    if (setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        bind(*fd, address->ai_addr, address->ai_addrlen) == 0 && listen(*fd, BACKLOG) == 0)
        return 0;
    int failure = errno;
    close(*fd);
    return failure;
}

static void describe(qw_listener *listener, const char *host) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound;
    memset(&bound, 0, sizeof bound);
    socklen_t size = sizeof bound;
    getsockname(listener->fd, &bound.any, &size);
    bool v6 = bound.any.sa_family == AF_INET6;
    listener->on_loopback = v6 ? IN6_IS_ADDR_LOOPBACK(&bound.v6.sin6_addr)
                               : ntohl(bound.v4.sin_addr.s_addr) >> 24 == 127;
    snprintf(listener->url, sizeof listener->url,
             strchr(host, ':') ? "http://[%.255s]:%u" : "http://%.255s:%u", host,
             ntohs(v6 ? bound.v6.sin6_port : bound.v4.sin_port));
}

qw_status qw_listen(const char *host, unsigned port, qw_listener *out, qw_error *err) {
    char service[16];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *addresses = NULL;
    int failure =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (failure || !addresses)
        return QW_FAIL(err, QW_INVALID, "cannot listen on '%s': %s", host, gai_strerror(failure));
    /* For a name such as localhost, IPv4 is what every client can reach. */
    const struct addrinfo *chosen = addresses;
    for (const struct addrinfo *a = addresses; a && chosen->ai_family != AF_INET; a = a->ai_next)
        if (a->ai_family == AF_INET) chosen = a;
    failure = bind_to(chosen, &out->fd);
    freeaddrinfo(addresses);
    if (failure == EADDRINUSE)
        return QW_FAIL(
            err, QW_BUSY,
            "port %u on %s is already in use; stop the other program or choose another with --port",
            port, host);
    if (failure)
        return QW_FAIL(err, QW_IO, "cannot listen on %s port %u: %s", host, port,
                       strerror(failure));
    describe(out, host);
    return QW_OK;
}

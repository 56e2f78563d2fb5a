/* memory.h: allocation.
 *
 * Bookkeeping comes from the heap, and running out of it aborts. Whatever scales with a model or
 * a conversation (weights, KV, snapshots) comes from qw_pages_alloc, which may fail. */
#pragma once
#include <string.h>

#include "base/error.h"

/* Zeroed; never NULL. Release with free(). */
void *qw_alloc(size_t count, size_t size) __attribute__((returns_nonnull));
void *qw_realloc(void *block, size_t count, size_t size) __attribute__((returns_nonnull));
void *qw_clone(const void *data, size_t count, size_t size) __attribute__((returns_nonnull));
char *qw_strdup(const char *text) __attribute__((returns_nonnull));

/* Returns `items` with room for at least `needed` elements, growing *capacity geometrically. */
void *qw_grow(void *items, size_t *capacity, size_t needed, size_t size)
    __attribute__((returns_nonnull));

/* A growable array of `type`, for use as a struct field or through a typedef. */
#define QW_ARRAY(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }
#define QW_RESERVE(array, needed)                                                                  \
    ((array)->items =                                                                              \
         qw_grow((array)->items, &(array)->capacity, needed, sizeof(__typeof__(*(array)->items))))
#define QW_PUSH(array, ...)                                                                        \
    (QW_RESERVE(array, (array)->count + 1), (array)->items[(array)->count++] = (__VA_ARGS__))
#define QW_APPEND(array, more, n)                                                                  \
    do {                                                                                           \
        size_t added = (n);                                                                        \
        QW_RESERVE(array, (array)->count + added);                                                 \
        if (added > 0)                                                                             \
            memcpy((array)->items + (array)->count, more, added * sizeof *(array)->items);         \
        (array)->count += added;                                                                   \
    } while (0)

typedef QW_ARRAY(qw_token) qw_tokens;
void qw_tokens_append(qw_tokens *tokens, const qw_token *more, size_t count);

typedef QW_ARRAY(const char *) qw_names; /* Borrows its strings. */
typedef QW_ARRAY(char *) qw_strings;     /* Owns them. */
void qw_strings_free(qw_strings *strings);

/* Zeroed memory straight from the system, on huge pages where it has them. */
typedef struct {
    void *data;
    size_t size;
} qw_pages;

QW_MUST_USE qw_status qw_pages_alloc(size_t size, qw_pages *out, qw_error *err);
void qw_pages_free(qw_pages *pages); /* Accepts a zeroed or freed value. */

/* Hands freed heap back to the system, after a large file was parsed. */
void qw_heap_trim(void);

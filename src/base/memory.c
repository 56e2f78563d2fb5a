#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/units.h"

#define HUGE_PAGE_BYTES (2 * QW_MIB)

static void *must_have(void *block) {
    if (block) return block;
    fputs("qwarm: out of memory\n", stderr);
    abort();
}

void *qw_alloc(size_t count, size_t size) {
    return must_have(calloc(qw_max(count, 1), size));
}

void *qw_realloc(void *block, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes)) return must_have(NULL);
    return must_have(realloc(block, bytes ? bytes : 1));
}

void *qw_clone(const void *data, size_t count, size_t size) {
    void *copy = qw_realloc(NULL, count, size);
    if (count > 0) memcpy(copy, data, count * size);
    return copy;
}

char *qw_strdup(const char *text) {
    return qw_clone(text, strlen(text) + 1, 1);
}

void *qw_grow(void *items, size_t *capacity, size_t needed, size_t size) {
    if (items && needed <= *capacity) return items;
    *capacity = qw_max(qw_max(needed, 16), *capacity + *capacity / 2);
    return qw_realloc(items, *capacity, size);
}

void qw_tokens_append(qw_tokens *tokens, const qw_token *more, size_t count) {
    QW_APPEND(tokens, more, count);
}

void qw_strings_free(qw_strings *strings) {
    for (size_t i = 0; i < strings->count; i++) free(strings->items[i]);
    free((void *)strings->items);
    *strings = (qw_strings){0};
}

qw_status qw_pages_alloc(size_t size, qw_pages *out, qw_error *err) {
    *out = (qw_pages){0};
    size_t mapped = qw_round_up(qw_max(size, 1), (size_t)sysconf(_SC_PAGESIZE));
    /* A huge page must be aligned to its size, so map extra and cut both ends. */
    size_t slack = mapped >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *block =
        mmap(NULL, mapped + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED)
        return QW_FAIL(err, QW_NO_MEMORY, "the system refused %s of memory",
                       qw_format_bytes(size).text);
    if (slack) {
        size_t head = qw_round_up((uintptr_t)block, slack) - (uintptr_t)block;
        if (head) munmap(block, head);
        block += head;
        munmap(block + mapped, slack - head);
#ifdef MADV_HUGEPAGE
        madvise(block, mapped, MADV_HUGEPAGE);
#endif
    }
    *out = (qw_pages){block, size};
    return QW_OK;
}

void qw_pages_free(qw_pages *pages) {
    if (pages->data) munmap(pages->data, qw_max(pages->size, 1));
    *pages = (qw_pages){0};
}

void qw_heap_trim(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

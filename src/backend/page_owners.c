#include "backend/page_owners.h"

#include <stdlib.h>

#include "base/memory.h"

void qw_page_owners_share(qw_page_owners *to, qw_page_owners *from, size_t pages) {
    assert(to->length == 0);
    if (pages == 0) return;
    if (pages > from->length)
        from->counts = (size_t **)qw_realloc((void *)from->counts, pages, sizeof *from->counts);
    for (; from->length < pages; from->length++)
        from->counts[from->length] = qw_clone(&(size_t){1}, 1, sizeof(size_t));
    *to = (qw_page_owners){(size_t **)qw_clone((void *)from->counts, pages, sizeof *to->counts),
                           pages};
    for (size_t i = 0; i < pages; i++) ++*to->counts[i];
}

bool qw_page_owners_drop(qw_page_owners *owners, size_t page) {
    if (page >= owners->length) return true;
    assert(page + 1 == owners->length);
    size_t *count = owners->counts[--owners->length];
    bool is_last = --*count == 0;
    if (is_last) free(count);
    if (page > 0) return is_last;
    free((void *)owners->counts);
    owners->counts = NULL;
    return is_last;
}

size_t qw_page_owners_shared(const qw_page_owners *owners, const qw_page_owners *other) {
    size_t first = 0;
    size_t end = other ? qw_min(owners->length, other->length) : owners->length;
    while (first < end) {
        size_t middle = first + (end - first) / 2;
        const size_t *count = owners->counts[middle];
        if (other ? count == other->counts[middle] : *count > 1)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

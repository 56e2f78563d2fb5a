/* page_owners.h: counts the sequences that hold each page of KV. Only a sequence's first pages are
 * ever shared, and a page has at least as many owners as the next. */
#pragma once
#include "base/common.h"

/* One sequence's. It starts zeroed, and holds no memory once every page is dropped. */
typedef struct {
    size_t **counts; /* [page], each shared with the other owners. Later pages have one owner. */
    size_t length;
} qw_page_owners;

/* `to` has no pages, and gets the first `pages` of `from`. */
void qw_page_owners_share(qw_page_owners *to, qw_page_owners *from, size_t pages);

/* Gives up a sequence's last page. Returns whether no other has it, so that it must be freed. */
bool qw_page_owners_drop(qw_page_owners *owners, size_t page);

/* How many of the sequence's pages `other` has too; with NULL, any other sequence. */
size_t qw_page_owners_shared(const qw_page_owners *owners, const qw_page_owners *other);

/* work.h: a cap on the time and memory that compiling a request's schemas may take. */
#pragma once
#include "base/common.h"

typedef struct {
    size_t spent, limit; /* In units of roughly constant time and memory. */
} qw_work_budget;

/* Returns false once the limit is passed. Callers then finish quickly, with results that are
 * well-formed but meaningless. */
static inline bool qw_work_spend(qw_work_budget *budget, size_t units) {
    budget->spent += units;
    return budget->spent <= budget->limit;
}

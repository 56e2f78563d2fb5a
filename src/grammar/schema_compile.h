/* schema_compile.h: compiles JSON Schema into a grammar. */
#pragma once
#include "grammar/grammar.h"

/* `source` is QW_FROM_SCHEMA or QW_FROM_ARGUMENTS. What cannot be enforced is an error if `strict`,
 * and is otherwise ignored. The rule's height says whether any value fits. */
QW_MUST_USE qw_status qw_compile_schema(qw_grammar *grammar, qw_rule_source source,
                                        const qw_json *schema, bool strict, qw_rule_id *out,
                                        qw_error *err);

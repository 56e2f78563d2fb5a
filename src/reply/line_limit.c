#include "reply/line_limit.h"

qw_str qw_line_limit_take(qw_line_limit *limit, qw_str piece, double now) {
    if (!limit->started) limit->started_at = now;
    limit->started = true;
    bool is_late = limit->rules.seconds > 0 && now - limit->started_at > limit->rules.seconds;
    for (size_t i = 0; i < piece.size; i++) {
        char c = piece.data[i];
        if (c == '\n' || c == '\r') {
            limit->reached = is_late;
            limit->in_indent = true;
            limit->indent = 0;
        } else if (c == ' ' || c == '\t') {
            limit->indent++;
        } else {
            limit->reached = limit->in_indent && limit->indent < limit->rules.min_indent;
            limit->in_indent = false;
        }
        if (limit->reached) return (qw_str){piece.data, i};
    }
    return piece;
}

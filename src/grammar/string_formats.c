#include "grammar/string_formats.h"

#define HEX "[0-9A-Fa-f]"

/* RFC 3339, without the year 0 and leap seconds, which common validators and date types reject. */
#define MULTIPLE_OF_4 "(0[48]|[2468][048]|[13579][26])"
#define LEAP_DAY "(\\d\\d" MULTIPLE_OF_4 "|" MULTIPLE_OF_4 "00)-02-29"
#define MONTH_AND_DAY                                                                              \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "((?!0000)\\d{4}-" MONTH_AND_DAY "|" LEAP_DAY ")"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_AND_MINUTE ":[0-5]\\d(\\.\\d+)?([Zz]|[+-]" HOUR_AND_MINUTE ")"
#define DURATION_TIME "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define DURATION_DATE "(\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)"
#define DURATION "P(" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME "|\\d+W)"

/* RFC 1123. No pattern can tell whether a label that starts with xn-- is valid Punycode. */
#define LABEL "(?![Xx][Nn]--)[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define ATOM "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL "(?=[^@]{1,64}@)" ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[A-Za-z]{2,63}"

/* RFC 3986. */
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(n) "(" GROUP ":){" #n "}"
#define LAST_TWO "(" GROUP ":" GROUP "|" IPV4 ")"
#define GAP_AFTER(n) "((" GROUP ":){0," #n "}" GROUP ")?::"
/* clang-format off */
#define IPV6                                                                                       \
    "((" GROUPS(6) "|::" GROUPS(5) "|" GAP_AFTER(0) GROUPS(4) "|" GAP_AFTER(1) GROUPS(3) "|"       \
    GAP_AFTER(2) GROUPS(2) "|" GAP_AFTER(3) GROUPS(1) "|" GAP_AFTER(4) ")" LAST_TWO "|"            \
    GAP_AFTER(5) GROUP "|" GAP_AFTER(6) ")"
#define URI_CHAR(more) "([A-Za-z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY "(" URI_CHAR(":") "*@)?(\\[" IPV6 "\\]|" URI_CHAR("") "*)(:\\d*)?"
#define URI_PATH "(//" AUTHORITY "(/" URI_CHAR(":@/") "*)?|(?!//)" URI_CHAR(":@/") "*)"
#define URI                                                                                        \
    "[A-Za-z][A-Za-z0-9+.-]*:" URI_PATH "(\\?" URI_CHAR(":@/?") "*)?(#" URI_CHAR(":@/?") "*)?"
/* clang-format on */

static const qw_string_format FORMATS[] = {
    {"date-time", "^" DATE "[Tt]" TIME "$", "^[0-9]{4}-[0-9]{2}-[0-9]{2}.[0-9]"},
    {"date", "^" DATE "$", "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"},
    {"time", "^" TIME "$", "^[0-9]{1,2}:[0-9]"},
    {"duration", "^" DURATION "$", "^[+-]?[Pp]"},
    {"email", "^" EMAIL "$", "@", 254},
    {"hostname", "^" LABEL "(\\." LABEL ")*$", "^[^ !-,/:-@]+$", 253},
    {"ipv4", "^" IPV4 "$", "^[0-9]+(\\.[0-9]+){3}$"},
    {"ipv6", "^" IPV6 "$", "^[0-9A-Fa-f]*:[0-9A-Fa-f]*:"},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$", "^.{8}(-.{4}){3}-"},
    {"uri", "^" URI "$", "^[A-Za-z][A-Za-z0-9+.-]*:"},
};

const qw_string_format *qw_string_format_named(qw_str name) {
    for (size_t i = 0; i < QW_COUNT(FORMATS); i++)
        if (qw_str_is(name, FORMATS[i].name)) return &FORMATS[i];
    return NULL;
}

/* nfc.h: Unicode's composed normal form. */
#pragma once
#include "base/buffer.h"

/* Returns the normal form of valid UTF-8: `text` itself if it is all ASCII, or else a view of
 * `scratch`, whose contents are replaced.
 *
 * Sorting combining marks takes quadratic time, so a run of more than 64 is sorted in pieces. */
qw_str qw_nfc(qw_str text, qw_buf *scratch);

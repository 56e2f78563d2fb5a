/* Finds one tag in the first directory of a TIFF structure. Damage means no orientation. */
#include "image/bitmap.h"

enum { TAG_ORIENTATION = 0x0112, TYPE_LONG = 4, ENTRY_BYTES = 12 };

/* 0 if it lies outside the data. */
static size_t number_at(qw_str tiff, size_t at, size_t bytes) {
    size_t number = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size; i++)
        number = number << 8 | (uint8_t)tiff.data[at + (tiff.data[0] == 'M' ? i : bytes - 1 - i)];
    return number;
}

unsigned qw_exif_orientation(qw_str exif) {
    bool has_label = exif.size >= 6 && qw_str_starts(exif, "Exif");
    qw_str tiff = qw_str_from(exif, has_label ? 6 : 0);
    if (!qw_str_starts(tiff, "II") && !qw_str_starts(tiff, "MM")) return 0;
    size_t directory = number_at(tiff, 4, 4);
    for (size_t i = 0; i < number_at(tiff, directory, 2); i++) {
        size_t entry = directory + 2 + i * ENTRY_BYTES;
        if (number_at(tiff, entry, 2) != TAG_ORIENTATION) continue;
        size_t value =
            number_at(tiff, entry + 8, number_at(tiff, entry + 2, 2) == TYPE_LONG ? 4 : 2);
        return value <= 8 ? (unsigned)value : 0;
    }
    return 0;
}

/* dump_pixels MIN_PIXELS MAX_PIXELS FILE...: prints each image as the vision tower would get it: a
 * line with its width and height and then its RGB bytes, or a line that starts with "error". */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "image/image.h"

static qw_status dump(qw_str file, qw_area_limits limits, qw_error *err) {
    qw_extent size;
    qw_pages rgb;
    QW_TRY(qw_image_measure(file, &size, err));
    qw_grid grid = qw_image_fit(size, limits);
    QW_TRY(qw_image_decode(file, grid, &rgb, err));
    printf("%zu %zu\n", grid.cols * QW_TOKEN_PIXELS, grid.rows * QW_TOKEN_PIXELS);
    fwrite(rgb.data, 3, qw_grid_tokens(grid) * QW_TOKEN_PIXELS * QW_TOKEN_PIXELS, stdout);
    qw_pages_free(&rgb);
    return QW_OK;
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    qw_area_limits limits = {strtoull(argv[1], NULL, 10), strtoull(argv[2], NULL, 10)};
    for (int i = 3; i < argc; i++) {
        qw_buf file = {0};
        qw_error err;
        qw_status st = qw_file_read(argv[i], QW_GIB, &file, &err);
        if (st == QW_OK) st = dump(qw_buf_str(&file), limits, &err);
        if (st != QW_OK) printf("error: %s\n", err.message);
        qw_buf_free(&file);
    }
    return 0;
}

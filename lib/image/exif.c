/* The one EXIF tag that matters. No other is looked at, so no other can do harm. */
#include <string.h>

#include "image/codec.h"

enum { ORIENTATION_TAG = 0x112, TYPE_SHORT = 3, TYPE_LONG = 4, ENTRY_BYTES = 12 };

/* 0 beyond the end. */
static size_t number_at(const uint8_t *tiff, size_t size, size_t offset, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; offset + bytes <= size && i < bytes; i++)
        value = value << 8 | tiff[offset + (tiff[0] == 'M' ? i : bytes - 1 - i)];
    return value;
}

int exif_orientation(const uint8_t *tiff, size_t size) {
    if (size < 8 || (memcmp(tiff, "II*\0", 4) != 0 && memcmp(tiff, "MM\0*", 4) != 0))
        return 1;
    size_t directory = number_at(tiff, size, 4, 4), entries = number_at(tiff, size, directory, 2);
    for (size_t at = directory + 2; entries-- > 0 && at + ENTRY_BYTES <= size; at += ENTRY_BYTES) {
        size_t type = number_at(tiff, size, at + 2, 2);
        if (number_at(tiff, size, at, 2) != ORIENTATION_TAG || (type != TYPE_SHORT && type != TYPE_LONG))
            continue;
        size_t value = number_at(tiff, size, at + 8, type == TYPE_SHORT ? 2 : 4);
        return value >= 1 && value <= 8 ? (int)value : 1;
    }
    return 1;
}

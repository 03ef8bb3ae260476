/* The table has a file of its own, so that a test can link a longer one in its place. */
#include <stddef.h>

#include "formats/dtype.h"

#define ROW(constant, traits) &traits,
const dtype_traits *const dtype_table[] = {DTYPES(ROW) NULL};

/* The folders where NVIDIA's libraries may lie. Each exists, is absolute and is listed once, and neither list depends
 * on the current folder. */
#pragma once

#include "base/text.h"

/* Those of LD_LIBRARY_PATH. */
text_list library_folders_named(void);

/* Those of the environment that gradpipe is installed in, of VIRTUAL_ENV and CONDA_PREFIX, of the Pythons on the PATH,
 * of pip's user site, of `built_with` (a list like PATH), of the CUDA toolkit and of the system, in that order. This
 * runs each Python and ldconfig. */
text_list library_folders_usual(const char *built_with);

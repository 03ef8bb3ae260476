#include "assets.h"

/* The Makefile names these files too, since the compiler's list of dependencies leaves them out. */
#define EMBED(name, path) \
    __asm__(".pushsection .rodata\n.globl " #name "\n" #name ":\n.incbin \"" path "\"\n.byte 0\n.popsection")

EMBED(report_style, "stages/logger/report/report.css");
EMBED(report_script, "stages/logger/report/report.js");

/* What an ELF shared object asks of the dynamic loader, read without loading it. */
#pragma once

#include "base/text.h"

typedef struct {
    text_list libraries; /* their sonames */
    char *run_path;      /* a list like PATH, or NULL */
} shared_object_needs;

/* Empty for a file that cannot be read as one, which is left for dlopen to report. */
shared_object_needs shared_object_read_needs(const char *path);
void shared_object_needs_free(shared_object_needs *needs);

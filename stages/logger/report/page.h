/* What every report has around its parts, and where it is written. */
#pragma once

#include "base/text.h"

void page_open(buffer *out, const char *title);
/* A heading, with the slider that smooths the charts. The script shows it if there are any to smooth. */
void page_add_learning_heading(buffer *out);
/* The caller adds its sentences, and then closes the page. */
void page_open_footer(buffer *out);
void page_close(buffer *out);

/* Whether there is a file that gradpipe has not written as a report. */
bool page_is_users_file(const char *path);
/* Prints the path of a file that it has written. */
bool page_write(const char *path, const buffer *page, error *err);

#include "page.h"

#include <sys/stat.h>

#include "assets.h"
#include "base/clock.h"
#include "base/file.h"
#include "html.h"
#include "stages/logger/history/axis.h"

#define PAGE_START "<!doctype html>\n<html lang=en><meta charset=utf-8>\n"

void page_open(buffer *out, const char *title) {
    buffer_print(out, PAGE_START
                 "<meta name=viewport content='width=device-width,initial-scale=1'>\n"
                 "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; img-src data:; "
                 "style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n<link rel=icon href='data:,'><title>");
    html_text(out, title);
    buffer_print(out, " · gradpipe</title>\n<style>\n%s</style>\n<body>\n", report_style);
}

void page_add_learning_heading(buffer *out) {
    buffer_print(out, "<div class=heading><h2>Learning</h2><label id=smoothing hidden>Smoothing "
                      "<input type=range max=20 value=8 /></label></div>\n");
}

void page_open_footer(buffer *out) {
    buffer_print(out, "<footer>Written by gradpipe report on %s.",
                 figure_moment(clock_unix_seconds(), "%Y-%m-%d at %H:%M %Z").text);
}

void page_close(buffer *out) {
    buffer_print(out, "</footer>\n<script>\n%s</script>\n</body></html>\n", report_script);
}

bool page_is_users_file(const char *path) {
    buffer text = {0};
    error ignored;
    const bool is_users =
        file_check_regular(path, &ignored) && file_read(path, &text, &ignored) && !text_starts(text.items, PAGE_START);
    free(text.items);
    return is_users;
}

/* A file is replaced in one step, since a browser may be reloading it. A link or a device, such as /dev/stdout, is
 * written through. */
bool page_write(const char *path, const buffer *page, error *err) {
    struct stat info;
    if (lstat(path, &info) != 0 || S_ISREG(info.st_mode)) {
        if (!file_replace(path, page->items, page->count, false, err))
            return false;
        text_print_line(stdout, "%s", path);
        return true;
    }
    FILE *to = fopen(path, "we");
    bool written = to && fwrite(page->items, page->count, 1, to) == 1;
    return (to && fclose(to) == 0 && written) || fail_errno(err, ERR_SYSTEM, "writing %s", path);
}

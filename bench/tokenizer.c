/* Encodes each line of a file once, on one thread that has seen no text before. Prints the seconds that this took, and
 * the number and the sum of the ids. */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "text/tokenizer/tokenizer.h"

int main(int argc, char **argv) {
    tokenizer *opened;
    buffer text = {0};
    error err;
    if (argc != 3)
        die("usage: tokenizer TOKENIZER FILE");
    if (!tokenizer_open(argv[1], &opened, &err) || !file_read(argv[2], &text, &err))
        die("%s", err.text);
    const double start = clock_seconds();
    token_encoder *encoder = token_encoder_new(opened);
    token_list ids = {0};
    int64_t count = 0, sum = 0;
    for (const char *line = text.items, *end; (end = memchr(line, '\n', text.count - (size_t)(line - text.items)));
         line = end + 1) {
        ids.count = 0;
        CHECK(token_encode(encoder, line, (size_t)(end + 1 - line), false, &ids));
        count += (int64_t)ids.count;
        EACH (id, &ids)
            sum += *id;
    }
    printf("%.6f %" PRId64 " %" PRId64 "\n", clock_seconds() - start, count, sum);
    return 0;
}

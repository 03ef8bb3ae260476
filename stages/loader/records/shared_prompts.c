#include "shared_prompts.h"

/* Fewer different values than FEWEST_VALUES may well be tags, and MANY_VALUES are no set of tags. */
enum { FEWEST_CHATS = 4, MANY_CHATS = 8, FEWEST_VALUES = 8, MANY_VALUES = 100 };

static int compare(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

static int by_prompt_and_value(const void *first, const void *second) {
    const prompt_sample *a = first, *b = second;
    return a->prompt != b->prompt ? compare(a->prompt, b->prompt) : compare(a->value, b->value);
}

static int by_answer(const void *a, const void *b) {
    return compare(((const prompt_sample *)a)->answer, ((const prompt_sample *)b)->answer);
}

/* A file has up to three such prompts. With more, it holds several samples of each of its prompts. */
static bool is_shared(size_t chats, size_t count, size_t all_chats) {
    return (chats >= MANY_CHATS && 4 * chats > count) || (chats >= FEWEST_CHATS && 2 * chats > all_chats);
}

bool shared_prompts_lack_input(prompt_sample *samples, size_t count, size_t all_chats, prompt_sharing *out) {
    *out = (prompt_sharing){0};
    if (count)
        qsort(samples, count, sizeof *samples, by_prompt_and_value);
    bool lacks = false;
    for (size_t start = 0, chats; start < count; start += chats) {
        prompt_sample *group = samples + start;
        size_t values = 0, answers = 0;
        for (chats = 0; start + chats < count && group[chats].prompt == group->prompt; chats++)
            values += group[chats].value && (!chats || group[chats].value != group[chats - 1].value);
        if (!is_shared(chats, count, all_chats))
            continue;
        qsort(group, chats, sizeof *group, by_answer);
        for (size_t i = 0; i < chats; i++)
            answers += !i || group[i].answer != group[i - 1].answer;
        lacks |= values == chats || (values >= FEWEST_VALUES && 2 * values > answers) || values >= MANY_VALUES;
        out->chats += chats;
        out->different_values += values;
    }
    return lacks && 2 * out->chats > count;
}

#include "generate/scheduler.h"

/* Fewer common tokens are not worth a pass's wait, nor a copy. */
enum { WORTH_SHARING = 8 };

static const int32_t *ids_of(const sequence *of) {
    return of->ids.items + of->skipped;
}

static int64_t length_of(const scheduler *self, const sequence *of) {
    return self->prompt_rows + (int64_t)of->ids.count - of->skipped;
}

static int64_t unread(const scheduler *self, const sequence *of) {
    return length_of(self, of) - of->text.length;
}

static size_t active_count(const scheduler *self) {
    return MIN(self->sequences.count, (size_t)self->most_sequences);
}

static void sequence_free(scheduler *self, sequence *gone) {
    kv_cache_release(self->cache, &gone->text);
    free(gone->ids.items);
    free(gone);
}

static bool take_off(sequence_list *list, const sequence *which) {
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i] == which) {
            memmove(list->items + i, list->items + i + 1, (--list->count - i) * sizeof(sequence *));
            return true;
        }
    }
    return false;
}

static bool evict_one(scheduler *self) {
    if (!self->kept.count)
        return false;
    sequence *oldest = self->kept.items[0];
    take_off(&self->kept, oldest);
    sequence_free(self, oldest);
    return true;
}

static void keep(scheduler *self, sequence *text) {
    PUSH(&self->kept, text);
    if ((int64_t)self->kept.count > self->most_kept)
        evict_one(self);
}

static sequence *sequence_new(const int32_t *ids, int64_t count) {
    sequence *made = NEW(sequence);
    RESERVE(&made->ids, (size_t)count + 1);
    memcpy(made->ids.items, ids, (size_t)count * sizeof *ids);
    made->ids.count = (size_t)count;
    return made;
}

void scheduler_add(scheduler *self, const generation_request *request) {
    sequence *made = sequence_new(request->ids, request->count);
    made->request = *request;
    PUSH(&self->sequences, made);
}

void scheduler_finish(scheduler *self, sequence *ended) {
    take_off(&self->sequences, ended);
    if (ended->text.length)
        keep(self, ended);
    else
        sequence_free(self, ended);
}

void scheduler_forget(scheduler *self) {
    while (evict_one(self)) {
    }
}

void scheduler_free(scheduler *self) {
    scheduler_forget(self);
    EACH (each, &self->sequences)
        sequence_free(self, *each);
    free(self->sequences.items);
    free(self->kept.items);
    free(self->planned.items);
    free(self->pieces.items);
    free(self->texts.items);
}

static void unstart(scheduler *self, sequence *which) {
    kv_cache_release(self->cache, &which->text);
    which->started = false;
    which->copy_at = 0;
}

/* What is cached is void if the ids have slid, or have become a long record: their positions are then others. */
static void settle_positions(scheduler *self, sequence *of) {
    const int64_t skipped = MAX((int64_t)of->ids.count - self->context, 0);
    const bool has_slid = skipped != of->skipped;
    of->skipped = skipped;
    const bool is_long = self->short_positions && length_of(self, of) > self->short_positions;
    if (has_slid || is_long != of->is_long)
        unstart(self, of);
    of->is_long = is_long;
}

/* ---- Starting ---- */

/* The longest starts that a sequence has in common with others. */
typedef struct {
    sequence *donor, *reader;
    int64_t forkable; /* from the donor */
    int64_t coming;   /* which the reader has yet to reach */
    int64_t passed;   /* by any, whether or not it can be forked there */
} common_starts;

/* Its last id is left out, since the logits after it are needed. */
static void compare(const scheduler *self, const sequence *own, sequence *other, bool is_earlier, common_starts *best) {
    if (other->is_long != own->is_long)
        return;
    const int64_t most = MIN(length_of(self, own) - 1, length_of(self, other)) - self->prompt_rows;
    int64_t same = 0;
    while (same < most && ids_of(own)[same] == ids_of(other)[same])
        same++;
    const int64_t common = self->prompt_rows + same, cached = MIN(common, other->text.length);
    if (cached > best->forkable && kv_cache_can_fork(self->cache, &other->text, cached))
        best->donor = other, best->forkable = cached;
    if (is_earlier && common > MAX(cached, best->coming))
        best->reader = other, best->coming = common;
    best->passed = MAX(best->passed, cached);
}

static common_starts find_common_starts(const scheduler *self, size_t index) {
    const sequence *own = self->sequences.items[index];
    common_starts best = {0};
    EACH (each, &self->kept)
        compare(self, own, *each, false, &best);
    for (size_t i = 0; i < active_count(self); i++)
        if (self->sequences.items[i]->started)
            compare(self, own, self->sequences.items[i], i < index, &best);
    return best;
}

static void ask_for_copy(const scheduler *self, sequence *of, int64_t length) {
    if (!kv_cache_rewinds(self->cache) && (!of->copy_at || length < of->copy_at))
        of->copy_at = length;
}

/* Of those that have started, and of one more that has `tokens` to read. */
static cache_demand demand_with(const scheduler *self, int64_t tokens) {
    cache_demand demand = {.readers = 1, .tokens = tokens};
    for (size_t i = 0; i < active_count(self); i++) {
        const sequence *each = self->sequences.items[i];
        if (each->started && unread(self, each) > 1)
            demand.readers++, demand.tokens += unread(self, each);
        else if (each->started)
            demand.growers++;
    }
    return demand;
}

/* Returns false if there is no room for it. The first sequence starts in any case, and takes its room from the rest. */
static bool start_or_wait(scheduler *self, size_t index) {
    sequence *own = self->sequences.items[index];
    common_starts found;
    bool has_room;
    do {
        found = find_common_starts(self, index);
        if (found.coming >= found.forkable + WORTH_SHARING) {
            ask_for_copy(self, found.reader, found.coming);
            return true;
        }
        if (take_off(&self->kept, found.donor))
            PUSH(&self->kept, found.donor);
        has_room = kv_cache_has_room(self->cache, demand_with(self, length_of(self, own) - found.forkable));
    } while (!has_room && evict_one(self));
    if (!has_room && index > 0)
        return false;
    if (has_room)
        CHECK(found.donor ? kv_cache_fork(self->cache, &found.donor->text, found.forkable, &own->text)
                          : kv_cache_reserve(self->cache, &own->text, 0));
    if (found.passed >= own->text.length + WORTH_SHARING)
        ask_for_copy(self, own, found.passed);
    return own->started = true;
}

/* ---- The pass ---- */

static bool preempt_after(scheduler *self, size_t index) {
    for (size_t i = active_count(self); --i > index;) {
        if (self->sequences.items[i]->started) {
            unstart(self, self->sequences.items[i]);
            return true;
        }
    }
    return false;
}

/* Returns how many tokens it took, which is 0 if earlier sequences hold the cache. */
static int64_t plan_piece(scheduler *self, size_t index, int64_t most_tokens) {
    sequence *own = self->sequences.items[index];
    const int64_t from = own->text.length, length = length_of(self, own);
    const int64_t to = MIN(from + most_tokens, own->copy_at ? own->copy_at : length);
    while (!kv_cache_reserve(self->cache, &own->text, to))
        if (!evict_one(self) && !preempt_after(self, index))
            return 0;
    PUSH(&self->planned, own);
    PUSH(&self->pieces, (text_piece){ids_of(own), from, to, length, .is_target = to == length});
    PUSH(&self->texts, &own->text);
    return to - from;
}

void scheduler_plan(scheduler *self) {
    sequence *const *active = self->sequences.items;
    self->planned.count = self->pieces.count = self->texts.count = 0;
    for (size_t i = 0; i < active_count(self); i++)
        settle_positions(self, active[i]);
    for (size_t i = 0; i < active_count(self); i++)
        if (!active[i]->started && !start_or_wait(self, i))
            break;
    int64_t for_prompts = self->pass_tokens;
    for (size_t i = 0; i < active_count(self); i++)
        for_prompts -= active[i]->started && unread(self, active[i]) == 1;
    for (size_t i = 0; i < active_count(self); i++) {
        if (active[i]->started && unread(self, active[i]) == 1)
            plan_piece(self, i, 1);
        else if (active[i]->started && for_prompts > 0)
            for_prompts -= plan_piece(self, i, for_prompts);
    }
    CHECK(self->planned.count > 0 || !self->sequences.count);
}

static void keep_copy(scheduler *self, const sequence *of) {
    sequence *copy = sequence_new(ids_of(of), MAX(of->text.length - self->prompt_rows, 0));
    copy->is_long = of->is_long;
    while (!kv_cache_fork(self->cache, &of->text, of->text.length, &copy->text)) {
        if (!evict_one(self)) {
            sequence_free(self, copy);
            return;
        }
    }
    keep(self, copy);
}

void scheduler_advance(scheduler *self) {
    for (size_t i = 0; i < self->planned.count; i++) {
        sequence *each = self->planned.items[i];
        kv_cache_advance(self->cache, &each->text, self->pieces.items[i].to);
        if (each->copy_at == each->text.length) {
            keep_copy(self, each);
            each->copy_at = 0;
        }
    }
}

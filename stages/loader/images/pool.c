#include "pool.h"

#include <pthread.h>

#include "base/pulse.h"

/* Small images are taken several at a time, since one costs less than the lock. */
enum { TURN_BYTES = 1 << 15 };

typedef struct queued_job {
    image_job job;
    int64_t begun, finished; /* rows */
    error *failure;
    struct queued_job *next;
} queued_job;

struct image_pool {
    image_framing framing;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_finished;
    queued_job *oldest, *newest;
};

static queued_job *await_work(image_pool *self) {
    for (;;) {
        for (queued_job *each = self->oldest; each; each = each->next)
            if (each->begun < each->job.count)
                return each;
        pthread_cond_wait(&self->has_work, &self->lock);
    }
}

static void *work(void *context) {
    image_pool *self = context;
    const int64_t bytes = image_bytes(&self->framing);
    buffer room = {0};
    pthread_mutex_lock(&self->lock);
    for (;;) {
        queued_job *own = await_work(self);
        const int64_t first = own->begun, end = MIN(first + divide_up(TURN_BYTES, bytes), own->job.count);
        own->begun = end;
        pthread_mutex_unlock(&self->lock);
        error err;
        bool ok = true;
        for (int64_t i = first; ok && i < end; i++)
            ok = image_row_render(&own->job.rows[i], &self->framing, &room, own->job.pixels + i * bytes, &err);
        pulse();
        pthread_mutex_lock(&self->lock);
        if (!ok && !own->failure)
            own->failure = memcpy(NEW(error), &err, sizeof err);
        own->finished += end - first;
        if (own->finished == own->job.count)
            pthread_cond_signal(&self->has_finished);
    }
    return NULL;
}

image_pool *image_pool_new(const image_framing *framing, int workers) {
    image_pool *self = NEW(image_pool);
    *self = (image_pool){*framing, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
                         .oldest = NULL};
    for (pthread_t thread; workers-- > 0;)
        if (pthread_create(&thread, NULL, work, self) != 0)
            die("cannot start a thread to decode images; lower loader.workers");
    return self;
}

void image_pool_add(image_pool *self, image_job job) {
    queued_job *added = NEW(queued_job);
    added->job = job;
    pthread_mutex_lock(&self->lock);
    *(self->oldest ? &self->newest->next : &self->oldest) = added;
    self->newest = added;
    pthread_mutex_unlock(&self->lock);
    pthread_cond_broadcast(&self->has_work);
}

bool image_pool_is_idle(const image_pool *self) {
    return !self->oldest;
}

bool image_pool_take(image_pool *self, image_job *done, error *err) {
    queued_job *taken = self->oldest;
    pthread_mutex_lock(&self->lock);
    while (taken->finished < taken->job.count)
        pthread_cond_wait(&self->has_finished, &self->lock);
    self->oldest = taken->next;
    pthread_mutex_unlock(&self->lock);
    free(taken->job.rows);
    *done = taken->job;
    done->rows = NULL;
    const bool ok = !taken->failure;
    if (!ok)
        *err = *taken->failure;
    free(taken->failure);
    free(taken);
    return ok;
}

#include "compute/shares.h"

#include "base/memory.h"

int shares_down(int64_t strips, int64_t panels, int64_t packing_strips, int threads) {
    const int64_t reading_panels = 1; /* what a pass over the left operand costs */
    int best = 1;
    int64_t least = INT64_MAX;
    for (int parts = 1; parts <= threads; parts++) {
        int64_t work =
            (divide_up(strips, parts) + packing_strips) * (divide_up(panels, threads / parts) + reading_panels);
        if (work < least) {
            least = work;
            best = parts;
        }
    }
    return best;
}

static bool is_empty(const share_cells *cells) {
    return cells->top >= cells->bottom || cells->left >= cells->right;
}

/* The blocks of a rectangle are of near-equal width. */
static void assign(share *to, const share_grid *grid, share_cells cells) {
    const int64_t width = cells.right - cells.left;
    to->rest = cells;
    to->block_end = cells.left + (width > 0 ? divide_up(width, divide_up(width, grid->block_panels)) : 0);
    to->done = to->dealt = cells.top;
}

void shares_start(const shares *self) {
    const share_grid *grid = &self->grid;
    const int down = shares_down(grid->strips, grid->panels, grid->packing_strips, self->count);
    const int across = self->count / down;
    for (int index = 0; index < self->count; index++) {
        const int i = index / across, j = index % across;
        share_cells cells = {0};
        if (i < down)
            cells = (share_cells){grid->strips * i / down, grid->strips * (i + 1) / down, grid->panels * j / across,
                                  grid->panels * (j + 1) / across, 0};
        omp_init_lock(&self->each[index].lock);
        assign(&self->each[index], grid, cells);
    }
}

void shares_end(const shares *self) {
    for (int index = 0; index < self->count; index++)
        omp_destroy_lock(&self->each[index].lock);
}

static bool deal_band(share *own, const share_grid *grid, share_cells *band) {
    share_cells *rest = &own->rest;
    if (!is_empty(rest) && own->dealt == rest->bottom) {
        own->dealt = rest->top;
        if (++rest->layer == grid->layers)
            assign(own, grid, (share_cells){rest->top, rest->bottom, own->block_end, rest->right, 0});
    }
    if (is_empty(rest))
        return false;
    own->done = own->dealt;
    own->dealt = MIN(own->done + grid->band_strips, rest->bottom);
    *band = (share_cells){own->done, own->dealt, rest->left, own->block_end, rest->layer};
    return true;
}

/* Strips times layers that the current block has not dealt yet. */
static int64_t undealt(const share *of, const share_grid *grid) {
    return (grid->layers - of->rest.layer) * (of->rest.bottom - of->rest.top) - (of->dealt - of->rest.top);
}

/* Panels that their owner has not begun cost the taker no packing of its own. */
static share_cells take_panels(share *from, const share_grid *grid) {
    share_cells *rest = &from->rest, taken = *rest;
    const int64_t unbegun = rest->right - from->block_end;
    const int64_t begun =
        (from->block_end - rest->left) * undealt(from, grid) / (grid->layers * (rest->bottom - rest->top));
    taken.left = rest->right -= MIN(unbegun, divide_up(unbegun + begun, 2));
    taken.layer = 0;
    return taken;
}

/* Of the last block: strips that are not dealt, from this layer on, or strips that are done, from the next. The taker
 * has to pack each layer again, and takes that much less than half. */
static share_cells take_strips(share *from, const share_grid *grid) {
    share_cells *rest = &from->rest, taken = *rest;
    const int64_t work = undealt(from, grid), later = grid->layers - rest->layer - 1;
    const int64_t lower = MIN((work / (later + 1) - grid->packing_strips) / 2, rest->bottom - from->dealt);
    const int64_t upper = later ? MIN((work / later - grid->packing_strips) / 2, from->done - rest->top) : 0;
    if (upper > 0 && upper * later > lower * (later + 1)) {
        taken.bottom = rest->top += upper;
        taken.layer++;
    } else {
        taken.top = rest->bottom -= MAX(lower, 0);
    }
    return taken;
}

static share_cells take_over(const shares *self, int own) {
    share_cells taken = {0};
    for (int step = 1; step < self->count && is_empty(&taken); step++) {
        share *other = &self->each[(own + step) % self->count];
        omp_set_lock(&other->lock);
        if (!is_empty(&other->rest))
            taken = (other->block_end < other->rest.right ? take_panels : take_strips)(other, &self->grid);
        omp_unset_lock(&other->lock);
    }
    return taken;
}

bool shares_next(const shares *self, int own, share_cells *band) {
    share *mine = &self->each[own];
    omp_set_lock(&mine->lock);
    bool found = deal_band(mine, &self->grid, band);
    omp_unset_lock(&mine->lock);
    if (found)
        return true;
    const share_cells taken = take_over(self, own);
    omp_set_lock(&mine->lock);
    assign(mine, &self->grid, taken);
    found = deal_band(mine, &self->grid, band);
    omp_unset_lock(&mine->lock);
    return found;
}

/* The terms in which the stages of the pipeline agree that a text can be cut.
 *
 * Each stage judges a seam from the characters beside it alone, and rewrites them as it would rewrite the text, so
 * that the next stage judges what it would see. A cut is safe when every stage up to one that separates the two sides
 * anyway treats the halves as it treats the whole. */
#pragma once

#include <stdint.h>

/* The character before the cut and the two after it. */
typedef struct {
    int32_t before, after, next;
} seam;

typedef enum {
    SEAM_UNSAFE,
    SEAM_SEPARATE, /* pieces end here in the whole text too, so later stages need not be asked */
    SEAM_JOINED,   /* this stage does the same to the halves, but in the whole text one piece runs across */
} seam_verdict;

/* Where a piece begins, for the stages that put something in front of one. */
typedef enum {
    PIECE_OPENS_TEXT,
    PIECE_FOLLOWS_CUT, /* its true beginning is in the text before the cut */
    PIECE_INSIDE,
} piece_origin;

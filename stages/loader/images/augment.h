/* What is done to an image on its way into a batch. All that is random in it follows from a key. */
#pragma once

#include "image/framing.h"

enum { AUGMENT_NONE, AUGMENT_CROP_FLIP, AUGMENT_IMAGENET };

typedef struct {
    image_view view;
    int right, down; /* the result then moves so far, and black comes in behind it */
} augmentation;

/* AUGMENT_IMAGENET is torchvision's RandomResizedCrop; AUGMENT_CROP_FLIP its RandomCrop of the framed image, padded by
 * an eighth on each side. Both flip half of the images. */
augmentation augment_draw(int kind, uint64_t key, const image_framing *framing, int width, int height);
/* Completes the rendered view. */
void augment_shift(const augmentation *drawn, uint8_t *pixels);

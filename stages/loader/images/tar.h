/* The images in a plain tar file, and their labels: WebDataset's KEY.cls beside KEY.jpg, or, in a tar that has no such
 * member, the folder that holds the image. */
#pragma once

#include "survey.h"

/* Gives each its place, its name and its label, or a fault. It decodes none. */
bool tar_list_images(const char *path, image_survey *out, error *err);

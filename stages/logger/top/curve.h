/* The loss curve of `top`, in Braille dots or in ASCII. */
#pragma once

#include "base/system/frame.h"
#include "stages/logger/history/history.h"

enum { TOP_CURVE_LEAST_ROWS = 5, TOP_CURVE_LEAST_COLUMNS = 24 };

bool top_curve_has_values(const history *past);
/* Adds `rows` rows: the curve with validation points, an axis with marks for what happened, and a legend. */
void top_curve_draw(frame *out, const history *past, int rows);

/* The report's style sheet, and its script, which only adds the values under the pointer. */
#pragma once

extern const char report_style[], report_script[];

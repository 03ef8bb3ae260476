/* report.css and report.js, as texts in the program. The script only adds the values under the pointer. */
#pragma once

extern const char report_style[], report_script[];

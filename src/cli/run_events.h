/* How `stillframe run` reports an event: as a sentence, or as a line of JSON. */
#pragma once

#include "supervisor/supervisor.h"

void report_run_text(const struct sf_run_options *options, const struct sf_run_event *event);
void report_run_json(const struct sf_run_options *options, const struct sf_run_event *event);

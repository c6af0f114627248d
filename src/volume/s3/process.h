/* The process that a volume asks for its keys. */
#pragma once

#include "base/error.h"

#include <jansson.h>

/*
 * Runs STILLFRAME_CREDENTIAL_PROCESS, or else botocore, in that environment. It sets the JSON
 * object that was printed. SF_UNSUPPORTED means that there is no botocore to ask.
 */
sf_status sf_s3_process_ask(char *const *environment, double patience_seconds, json_t **answer);

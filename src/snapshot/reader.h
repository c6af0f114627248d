#ifndef SF_SNAPSHOT_READER_H
#define SF_SNAPSHOT_READER_H

#include "store/choice.h"

struct sf_reader {
    struct sf_choice choice;
    struct sf_error damage; /* of the chosen snapshot */
    uint64_t spare_limit;
    struct sf_name_text name;
    struct sf_snapshot_info info;
    struct sf_contents contents;
};

#endif

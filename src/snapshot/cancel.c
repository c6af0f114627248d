/* Giving up a snapshot whose tensors are still being copied. */
#include "snapshot/checkpointer.h"

sf_status sf_cancel(sf_checkpointer *self)
{
    if (sf_ranks_are_several(&self->ranks))
        return sf_fail(SF_INVALID, "one rank cannot cancel a snapshot of several. Let it end");
    sf_capture_report(self->capture, sf_fail(SF_CANCELLED, "it was interrupted"));
    return SF_OK;
}

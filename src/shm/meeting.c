/* Passes an invitation from a rank to its supervisor, and the answer back. */
#include "base/system.h"
#include "shm/shm.h"

#include <signal.h>

#define ANSWER_SECONDS 30.0

sf_status sf_shm_invite(struct sf_shm *shm, struct sf_invitation *invitation)
{
    struct sf_meeting *meeting = &shm->header->meeting;
    meeting->invitation = *invitation;
    uint32_t number = ++meeting->asked;
    /* The supervisor sleeps until it has news of a child. */
    kill(shm->supervisor, SIGCHLD);
    for (double since = sf_now_seconds(); meeting->answered != number; sf_sleep(0.001))
        if (sf_now_seconds() - since > ANSWER_SECONDS)
            return sf_fail(SF_UNREACHABLE, "`stillframe run` gave no answer for %.0f s",
                           ANSWER_SECONDS);
    invitation->hub = meeting->invitation.hub;
    return *meeting->problem ? sf_fail(SF_UNREACHABLE, "%.255s", meeting->problem) : SF_OK;
}

bool sf_shm_take_invitation(struct sf_shm *shm, struct sf_invitation *invitation)
{
    struct sf_meeting *meeting = &shm->header->meeting;
    if (meeting->asked == meeting->answered)
        return false;
    *invitation = meeting->invitation;
    /* The memory is mapped by every rank, and so would be in a core dump. */
    explicit_bzero(meeting->invitation.secret, sizeof meeting->invitation.secret);
    return true;
}

void sf_shm_answer(struct sf_shm *shm, const struct sf_invitation *invitation, sf_status status)
{
    struct sf_meeting *meeting = &shm->header->meeting;
    meeting->invitation.hub = invitation->hub;
    snprintf(meeting->problem, sizeof meeting->problem, "%.255s",
             status == SF_OK ? "" : sf_error_message());
    meeting->roster = status == SF_OK ? invitation->roster : 0;
    meeting->answered = meeting->asked;
}

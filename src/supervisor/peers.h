/*
 * The links between a job's supervisors: a star of TLS connections, under the job's secret.
 *
 *   member --its facts--> hub --everyone's facts, merged--> members
 *
 * Each side sends whenever its facts change, and every second besides. A link that closes without
 * a farewell, or that falls silent, counts as a lost machine. News raises SIGCHLD in this process.
 */
#pragma once

#include "shm/meeting.h"
#include "supervisor/facts.h"

struct sf_peers;

/* The hub listens, and sets the invitation's port. A member returns once the hub has answered. */
sf_status sf_peers_meet(struct sf_invitation *invitation, struct sf_peers **peers);

/* The rest take NULL, for a supervisor that has met nobody. */

void sf_peers_tell(struct sf_peers *peers, const struct sf_facts *own);

/* At the hub these are the members' facts. At a member they are everyone's. */
struct sf_facts sf_peers_heard(struct sf_peers *peers);

/* Without a farewell, the others take this machine for lost. */
void sf_peers_leave(struct sf_peers *peers, bool with_farewell);

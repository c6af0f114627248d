/* test_nfs.py runs this on two NFS clients of one large export, which cache for an hour. */
#include "support/fixture.h"
#include "volume/directory/network.h"
#include "volume/record.h"

static struct sf_volume *open_at(const char *path)
{
    struct sf_volume *volume;
    OK(sf_volume_open(path, SF_VOLUME_CREATE, &volume));
    return volume;
}

TEST(a_name_that_was_missing_shows_as_soon_as_another_machine_has_sealed_it)
{
    struct sf_volume *first = open_at("/tmp/first/run"), *second = open_at("/tmp/second/run");
    for (int look = 0; look < 3; look++)
        REQUIRE(sf_volume_look_for(second, "verdict") == SF_NOT_FOUND);
    OK(sf_record_write(first, "verdict", "yes", 3));
    OK(sf_volume_look_for(second, "verdict"));
    sf_volume_close(first);
    sf_volume_close(second);
}

TEST(the_write_budget_is_one_jobs_share_of_the_cluster)
{
    struct sf_volume *remote = open_at("/tmp/first/run"), *local = open_at("/tmp/export/run");
    REQUIRE(local->ops->capacity_bytes(local) > 100 * SF_NETWORK_SHARE_BYTES);
    REQUIRE(remote->ops->capacity_bytes(remote) == SF_NETWORK_SHARE_BYTES);
    sf_volume_close(remote);
    sf_volume_close(local);
}

MAIN(ENTRY(a_name_that_was_missing_shows_as_soon_as_another_machine_has_sealed_it),
     ENTRY(the_write_budget_is_one_jobs_share_of_the_cluster))

/* The name under which the ranks pass the job's secret is for the run's owner only. */
#include "store/name.h"
#include "support/served.h"
#include "volume/record.h"

#include <sys/stat.h>

static void write_both(void)
{
    struct sf_volume *volume;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    OK(sf_record_write(volume, sf_name_for_trial(7).text, "secret", 6));
    OK(sf_record_write(volume, "attempt-1", NULL, 0));
    OK(sf_volume_look_for(volume, sf_name_for_trial(7).text));
    sf_volume_close(volume);
}

TEST(in_a_directory_other_users_may_not_read_it)
{
    struct stat secret, marker;
    mode_t mask = umask(0);
    write_both();
    umask(mask);
    REQUIRE(stat(file_path(".data", 0), &secret) == 0 &&
            stat(file_path("attempt", 0), &marker) == 0);
    REQUIRE((secret.st_mode & 0777) == 0600 && (marker.st_mode & 0777) == 0666);
}

TEST(on_a_server_a_read_only_key_may_not_read_it)
{
    struct sf_volume *volume;
    start_server();
    write_both();
    setenv("STILLFRAME_KEY", ALICE_READING, 1);
    OK(sf_volume_open(location, SF_VOLUME_EXISTING, &volume));
    OK(sf_volume_look_for(volume, "attempt-1"));
    FAILS(sf_volume_look_for(volume, sf_name_for_trial(7).text), SF_DENIED, "may only read");
    sf_volume_close(volume);
}

MAIN(ENTRY(in_a_directory_other_users_may_not_read_it),
     SERVED(on_a_server_a_read_only_key_may_not_read_it))

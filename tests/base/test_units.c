#include "support/fixture.h"

TEST(sizes_are_read_as_people_type_them)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {{"3", 3},
                 {"3 bytes", 3},
                 {"2g", 2 * SF_GIB},
                 {"2Gi", 2 * SF_GIB},
                 {"5MiB", 5 * SF_MIB},
                 {"7kB", 7000},
                 {" 1.5 G\r\n", 3 * SF_GIB / 2},
                 {".5tb", 500000000000},
                 {"9223372036854775799", 9223372036854775799}};
    uint64_t bytes;
    for (size_t i = 0; i < SF_COUNT(sizes); i++)
        REQUIRE(sf_parse_bytes(sizes[i].text, &bytes) && bytes == sizes[i].bytes);
    static const char *const wrong[] = {"",
                                        "G",
                                        ".",
                                        "-1",
                                        "1.000",
                                        "1,5G",
                                        "1.2.3",
                                        "1Gx",
                                        "1 2",
                                        "99999P",
                                        "99999999999999999999"};
    for (size_t i = 0; i < SF_COUNT(wrong); i++)
        REQUIRE(!sf_parse_bytes(wrong[i], &bytes));
}

TEST(durations_are_read_as_people_type_them)
{
    static const struct {
        const char *text;
        double seconds;
    } times[] = {{"90s", 90},           {"10m", 600},
                 {" 10 Minutes ", 600}, {"1h30m", 5400},
                 {"1.5h", 5400},        {"1 day 1 s", 86401},
                 {"250ms", 0.25},       {"2w", 1209600},
                 {"00:10:00", 600},     {"100:00:01\r\n", 360001},
                 {"2-01:00:00", 176400}};
    double seconds;
    for (size_t i = 0; i < SF_COUNT(times); i++)
        REQUIRE(sf_parse_duration(times[i].text, &seconds) && seconds == times[i].seconds);
    static const char *const wrong[] = {"",        "10",        "m",       "-1s",    "1h30",
                                        "1e3s",    "10 months", "1:30",    "1-2:30", "0:60:00",
                                        "1:2:3:4", "1.5:00:00", "-1:00:00"};
    for (size_t i = 0; i < SF_COUNT(wrong); i++)
        REQUIRE(!sf_parse_duration(wrong[i], &seconds));
}

MAIN(ENTRY(sizes_are_read_as_people_type_them), ENTRY(durations_are_read_as_people_type_them))

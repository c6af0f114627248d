/* Where the requests for a bucket would go. Nothing is sent. */
#include "support/fixture.h"
#include "volume/s3/endpoint.h"

static char *no_variables[] = {NULL};

static sf_status find(const char *url, const char *region, const char *bucket,
                      struct sf_s3_endpoint *endpoint)
{
    static struct sf_s3_account account = {.environment = no_variables, .ca_bundle = "/dev/null"};
    snprintf(account.endpoint, sizeof account.endpoint, "%s", url);
    snprintf(account.region, sizeof account.region, "%s", region);
    return sf_s3_endpoint_find(&account, bucket, endpoint);
}

TEST(an_endpoint_has_the_host_that_aws_documents)
{
    const struct {
        const char *url, *region, *bucket, *host;
        bool virtual_host;
    } cases[] = {
        {"", "", "runs", "s3.us-east-1.amazonaws.com", true},
        {"", "eu-west-3", "my.runs", "s3.eu-west-3.amazonaws.com", false},
        {"", "cn-north-1", "runs", "s3.cn-north-1.amazonaws.com.cn", true},
        {"https://s3.amazonaws.com", "aws-global", "runs", "s3.us-east-1.amazonaws.com", true},
        {"http://ec2-1.compute-1.amazonaws.com", "", "runs", "ec2-1.compute-1.amazonaws.com",
         false},
        {"https://s3-1.elb.amazonaws.com", "", "runs", "s3-1.elb.amazonaws.com", false},
        {"HTTP://[::1]:9000//", "auto", "runs", "[::1]:9000", false},
    };
    for (size_t i = 0; i < SF_COUNT(cases); i++) {
        struct sf_s3_endpoint endpoint;
        OK(find(cases[i].url, cases[i].region, cases[i].bucket, &endpoint));
        assert_string_equal(endpoint.host, cases[i].host);
        REQUIRE(endpoint.virtual_host == cases[i].virtual_host && !*endpoint.root);
    }
}

TEST(each_of_googles_endpoints_gets_its_dialect)
{
    const char *const urls[] = {"https://storage.googleapis.com",
                                "https://storage.europe-west3.rep.googleapis.com",
                                "https://storage-own.p.googleapis.com"};
    struct sf_s3_endpoint endpoint;
    for (size_t i = 0; i < SF_COUNT(urls); i++) {
        OK(find(urls[i], "auto", "runs", &endpoint));
        REQUIRE(endpoint.dialect == &sf_s3_google);
    }
    OK(find("https://storage.example.org", "auto", "runs", &endpoint));
    REQUIRE(endpoint.dialect == &sf_s3_amazon);
}

TEST(a_redirect_changes_only_the_region_in_the_hosts_name)
{
    struct sf_s3_endpoint endpoint;
    OK(find("https://s3-fips.us-east-1.amazonaws.com", "us-east-1", "runs", &endpoint));
    REQUIRE(!sf_s3_endpoint_move(&endpoint, "example.org/") &&
            !sf_s3_endpoint_move(&endpoint, "a.b"));
    REQUIRE(sf_s3_endpoint_move(&endpoint, "us-west-2"));
    assert_string_equal(endpoint.host, "s3-fips.us-west-2.amazonaws.com");
}

TEST(a_prefix_is_read_as_a_path_is)
{
    const char *const cases[][2] = {{"s3://runs", ""},
                                    {"s3://runs//", ""},
                                    {"S3://runs/a//./b/", "a/b/"},
                                    {"s3://runs/a b+c%20?", "a b+c%20?/"}};
    for (size_t i = 0; i < SF_COUNT(cases); i++) {
        struct sf_s3_location parsed;
        OK(sf_s3_location_parse(cases[i][0], &parsed));
        assert_string_equal(parsed.bucket, "runs");
        assert_string_equal(parsed.prefix, cases[i][1]);
    }
}

TEST(what_was_not_meant_as_typed_is_refused_with_its_cause)
{
    char overlong[1000];
    snprintf(overlong, sizeof overlong, "s3://runs/%0880d", 0);
    const char *const cases[][2] = {{"s3://", "no bucket"},
                                    {"s3:///run", "no bucket"},
                                    {"s3://$BUCKET/run", "expanded $BUCKET"},
                                    {"s3://runs/${JOB}", "expanded ${JOB}"},
                                    {"s3://runs/one\r", "carriage return"},
                                    {"s3://runs/$(a\nb)", "line feed"},
                                    {"s3://runs/one ", "stray space"},
                                    {"s3://runs/a/../b", "without .."},
                                    {"s3://my runs/one", "only letters"},
                                    {"s3://minio:9000/runs", "AWS_ENDPOINT_URL"},
                                    {"s3://runs.s3.amazonaws.com/one", "no bucket's name"},
                                    {"s3://runs--usw2-az1--x-s3/one", "directory bucket"},
                                    {"s3://id:hid/den@runs/one", "holds keys"},
                                    {overlong, "over 879 bytes"}};
    for (size_t i = 0; i < SF_COUNT(cases); i++) {
        REQUIRE(sf_s3_location_parse(cases[i][0], &(struct sf_s3_location){0}) != SF_OK);
        REQUIRE(strstr(sf_error_message(), cases[i][1]) && !strstr(sf_error_message(), "hid/"));
    }
    const char *const urls[][2] = {{"minio:9000", "Start it with https://"},
                                   {"https://id:hidden@minio", "holds keys"},
                                   {"https://minio/?x", "Give one like"}};
    for (size_t i = 0; i < SF_COUNT(urls); i++) {
        FAILS(find(urls[i][0], "", "runs", &(struct sf_s3_endpoint){0}), SF_INVALID, urls[i][1]);
        REQUIRE(!strstr(sf_error_message(), "hidden"));
    }
}

MAIN(ENTRY(an_endpoint_has_the_host_that_aws_documents),
     ENTRY(each_of_googles_endpoints_gets_its_dialect),
     ENTRY(a_redirect_changes_only_the_region_in_the_hosts_name),
     ENTRY(a_prefix_is_read_as_a_path_is),
     ENTRY(what_was_not_meant_as_typed_is_refused_with_its_cause))
